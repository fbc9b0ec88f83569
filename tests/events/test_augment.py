import numpy as np
import pytest
import torch

from netslim.data import Batch
from netslim.data.events_source import Events, pack, pixel_channels, unpack
from netslim.events import PRESETS, preset
from netslim.events.augment import augment, cutmix, is_augmented

COUNT = 5000
LINE = Events(np.arange(COUNT) * 100, np.full(COUNT, 350, np.int32))


def varied(events, rounds=1, **settings):
    chosen = preset("tutorial", **settings)
    assert is_augmented(chosen)
    return unpack(augment(chosen, Batch(pack([events] * rounds), None)).inputs)


def test_drop_and_chunk():
    (kept,) = varied(LINE, drop=0.1)
    assert len(kept.times) == 4500
    assert set(kept.times) < set(LINE.times)
    lost = [np.setdiff1d(LINE.times, each.times) for each in varied(LINE, 200, chunk=0.02)]
    runs = [run for run in lost if len(run)]
    assert 40 < len(runs) < 80
    assert all(len(run) <= 100 and (np.diff(run) == 100).all() for run in runs)


def test_channel_jitter_is_truncated_and_leaves_the_range():
    (moved,) = varied(LINE, jitter=1.0)
    assert (moved.channels == 350).mean() == pytest.approx(0.683, abs=0.02)
    (edge,) = varied(Events(LINE.times, LINE.channels * 0), jitter=1.0)
    assert len(edge.times) / COUNT == pytest.approx(0.841, abs=0.02)


def test_skew_time_jitter_and_noise():
    factors = np.array([each.times[-1] / LINE.times[-1] for each in varied(LINE, 100, skew=1.2)])
    assert 1 / 1.2 - 1e-5 < factors.min() < 0.86 < 1.17 < factors.max() < 1.2
    assert (varied(LINE, time_jitter_us=5)[0].times - LINE.times).std() == pytest.approx(5, rel=0.05)
    noisy = varied(LINE, 100, noise=35)
    added = [len(each.times) - COUNT for each in noisy]
    assert 0 <= min(added) < 5 < 30 < max(added) < 35
    assert all(each.times[-1] == LINE.times[-1] for each in noisy)


def moves(x, y, **settings):
    """Where one event of a 64 x 48 camera goes. A second, at the centre, keeps the sample from emptying."""
    events = Events(
        np.arange(2), pixel_channels(np.array([x, 32]), np.array([y, 24]), 1, (64, 48)).astype(np.int32)
    )
    firsts = [
        each.channels[0] for each in varied(events, 600, sensor=(64, 48), **settings) if not each.times[0]
    ]
    polarity, rows, columns = np.unravel_index(firsts, (2, 48, 64))
    assert polarity.all()
    return columns, rows


def test_camera_moves():
    x, y = moves(30, 20, shift=4)
    assert (x.min(), x.max(), y.min(), y.max()) == (26, 33, 16, 23)
    assert ((x != 30) | (y != 20)).mean() == pytest.approx(0.3, abs=0.06)
    x, y = moves(52, 24, rotation=10)
    assert (x.min(), x.max(), y.min(), y.max()) == (52, 52, 20, 28)
    x, y = moves(52, 24, zoom=1.2)
    assert (x.min(), x.max(), y.min(), y.max()) == (49, 56, 24, 24)
    assert len(moves(63, 47, rotation=10)[0]) == 600  # clamped
    assert len(moves(63, 47, zoom=1.2)[0]) < 560  # lost


def test_cutmix_replaces_a_span_of_time():
    samples = [
        Events(np.arange(n) * step, np.full(n, own, np.int32))
        for own, (n, step) in enumerate([(90, 7), (40, 11), (1, 1)])
    ]
    for seed in range(30):
        mixed, donors, shares = cutmix(samples, np.random.default_rng(seed))
        assert sorted(donors) == [0, 1, 2]
        for own, (events, donor, share) in enumerate(zip(mixed, donors, shares, strict=True)):
            if donor != own:
                run, times = events.times[events.channels == donor], samples[own].times
                assert share == len(run) / len(events.times)
                assert (
                    events.times[events.channels == own].tolist()
                    == times[(times < run[0]) | (times > run[-1])].tolist()
                )


def test_cutmix_targets_follow_the_events():
    samples = [Events(np.arange(50) * 10 + own, np.full(50, own, np.int32)) for own in range(4)]
    inputs, targets = augment(preset("tutorial", classes=4, cutmix=1), Batch(pack(samples), torch.arange(4)))
    shares = [np.bincount(each.channels, minlength=4) / len(each.times) for each in unpack(inputs)]
    assert targets.numpy() == pytest.approx(np.array(shares))
    assert (targets.diagonal() < 1).any()


@pytest.mark.parametrize("name", PRESETS)
def test_results_are_valid_repeatable_and_leave_the_batch_alone(batch, name):
    chosen = preset(name, drop=0.6)
    given = Batch(batch(1, 2, 300, 50, channels=chosen.channels), torch.tensor([0, 1, 0, 1]))
    before = {key: value.clone() for key, value in given.inputs.items()}
    for seed in range(20):
        results = []
        for _ in range(2):
            torch.manual_seed(seed)
            results.append(augment(chosen, given).inputs)
        assert all(torch.equal(results[0][key], results[1][key]) for key in before)
        for times, channels in unpack(results[0]):
            assert (np.diff(times) >= 0).all()
            assert 0 <= channels.min() <= channels.max() < chosen.channels
    assert all(torch.equal(before[key], given.inputs[key]) for key in before)
