"""Augmentation of event streams, CutMix included. Times and coordinates stay whole numbers."""

import math

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch.nn import functional

from netslim.data import Batch
from netslim.data.events_source import Events, joined, pack, pixel_channels, unpack
from netslim.events.presets import Preset

CHANCE = 0.3  # of losing a chunk, and of each of the camera's shift, rotation and zoom


def is_augmented(preset: Preset) -> bool:
    amounts = [preset.drop, preset.chunk, preset.jitter, preset.skew - 1, preset.time_jitter_us, preset.noise]
    camera = [preset.shift, preset.rotation, preset.zoom - 1] if preset.sensor else []
    return any([*amounts, *camera, preset.cutmix])


def augment(preset: Preset, batch: Batch) -> Batch:
    """A varied copy of a batch. It draws its seed from PyTorch's generator, which checkpoints hold."""
    random = np.random.default_rng(int(torch.randint(2**62, ())))
    vary = _camera if preset.sensor else _audio
    samples = []
    for events in unpack(batch.inputs):
        varied = vary(events, preset, random)
        samples.append(varied if len(varied.times) else events)
    labels = batch.labels
    if random.random() < preset.cutmix:
        samples, donors, shares = cutmix(samples, random)
        if labels is not None:
            soft = (
                labels if labels.is_floating_point() else functional.one_hot(labels, preset.classes).float()
            )
            labels = soft.lerp(soft[donors], soft.new_tensor(shares)[:, None])
    return Batch(pack(samples), labels)


def _audio(events: Events, preset: Preset, random: Generator) -> Events:
    events = drop_chunk(drop(events, preset.drop, random), preset.chunk, random)
    if preset.jitter:
        channels = events.channels + _steps(len(events.times), preset.jitter, random)
        events = Events(events.times, channels).at((channels >= 0) & (channels < preset.channels))
    return add_noise(warp_time(events, preset, random), preset, random).sorted()


def _camera(events: Events, preset: Preset, random: Generator) -> Events:
    events = drop(drop_chunk(events, preset.chunk, random), preset.drop, random)
    return move_pixels(warp_time(add_noise(events, preset, random), preset, random).sorted(), preset, random)


def _steps(count: int, deviation: float, random: Generator) -> NDArray:
    return (random.standard_normal(count, np.float32) * deviation).astype(np.int32)


def drop(events: Events, share: float, random: Generator) -> Events:
    count = len(events.times)
    kept = np.ones(count, bool)
    kept[random.choice(count, round(share * count), replace=False, shuffle=False)] = False
    return events.at(kept)


def drop_chunk(events: Events, share: float, random: Generator) -> Events:
    count = len(events.times)
    if share * count < 1 or random.random() >= CHANCE:
        return events
    size = random.integers(1, int(share * count), endpoint=True)
    first = random.integers(count - size, endpoint=True)
    return joined(events.at(slice(first)), events.at(slice(first + size, None)))


def warp_time(events: Events, preset: Preset, random: Generator) -> Events:
    """One skew for the sample, then a jitter for each event, which may leave them unsorted."""
    times = (events.times * random.uniform(1 / preset.skew, preset.skew)).astype(np.int64)
    if preset.time_jitter_us:
        times = (times + random.standard_normal(len(times), np.float32) * preset.time_jitter_us).astype(
            np.int64
        )
    return Events(times, events.channels)


def add_noise(events: Events, preset: Preset, random: Generator) -> Events:
    """Events at any address within the sample's span, added at its end."""
    count = int(random.uniform(0, preset.noise))
    if not count or not len(events.times):
        return events
    times = random.integers(events.times.min(), events.times.max(), count, endpoint=True)
    return joined(events, Events(times, random.integers(preset.channels, size=count, dtype=np.int32)))


def move_pixels(events: Events, preset: Preset, random: Generator) -> Events:
    """Jitter, shift, rotation and zoom. Events that leave the sensor are lost, but rotation clamps."""
    assert preset.sensor
    width, height = preset.sensor
    polarity, y, x = np.unravel_index(events.channels, (2, height, width))
    inside = np.ones(len(x), bool)

    def moved(new_x: NDArray, new_y: NDArray) -> tuple[NDArray, NDArray]:
        inside[(new_x < 0) | (new_x >= width) | (new_y < 0) | (new_y >= height)] = False
        return new_x, new_y

    def turned(angle: float, zoom: float) -> tuple[NDArray, NDArray]:
        across, down = x + (1 - width) / 2, y + (1 - height) / 2  # from the centre to each pixel's middle
        cos, sin = zoom * math.cos(angle), zoom * math.sin(angle)
        new_x, new_y = cos * across - sin * down + width / 2, sin * across + cos * down + height / 2
        return np.floor(new_x).astype(np.int64), np.floor(new_y).astype(np.int64)

    if preset.jitter:
        x, y = moved(x + _steps(len(x), preset.jitter, random), y + _steps(len(x), preset.jitter, random))
    if preset.shift and random.random() < CHANCE:
        right, down = random.integers(-preset.shift, preset.shift, 2)
        x, y = moved(x + right, y + down)
    if preset.rotation and random.random() < CHANCE:
        x, y = turned(math.radians(random.uniform(-preset.rotation, preset.rotation)), 1)
        x, y = x.clip(0, width - 1), y.clip(0, height - 1)
    if preset.zoom > 1 and random.random() < CHANCE:
        x, y = moved(*turned(0, random.uniform(1 / preset.zoom, preset.zoom)))
    return Events(events.times, pixel_channels(x, y, polarity, preset.sensor).astype(np.int32)).at(inside)


def cutmix(samples: list[Events], random: Generator) -> tuple[list[Events], list[int], list[float]]:
    """Each sample with a run of a donor's events in place of its own, the donors, and the runs' shares."""
    runs = []
    for events in samples:
        size = int(random.integers(1, max(len(events.times), 2)))
        first = random.integers(max(len(events.times) - size, 1))
        runs.append(events.at(slice(first, first + size)))
    donors, mixed, shares = random.permutation(len(samples)).tolist(), [], []
    for events, donor in zip(samples, donors, strict=True):
        run = runs[donor]
        before, after = (
            events.times.searchsorted(run.times[0]),
            events.times.searchsorted(run.times[-1], "right"),
        )
        mixed.append(joined(events.at(slice(before)), run, events.at(slice(after, None))))
        shares.append(len(run.times) / len(mixed[-1].times))
    return mixed, donors, shares
