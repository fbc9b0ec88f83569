"""The report's account of answers: accuracy by class, and the samples on which the two models differ."""

import base64
import dataclasses
import io
from typing import Any

import torch
from PIL import Image, ImageColor
from torch import Tensor

from netslim import plots
from netslim.calls import tensors
from netslim.data import Preprocessing, pixels, tokenizer
from netslim.search.result import Result
from netslim.training.losses import Task

_MOST_VALUES = 2**24  # of outputs for each pixel or token, which take seconds to go through in full
_MOST_SHOWN = 12
_THUMBNAIL = 128


@dataclasses.dataclass(frozen=True)
class ByClass:
    name: str
    count: int
    before: float
    after: float

    @property
    def lost(self) -> float:
        return self.count * (self.before - self.after) / 100


@dataclasses.dataclass
class Sample:
    facts: dict[str, str]
    outcome: str = ""
    text: str = ""
    pictures: dict[str, str] = dataclasses.field(default_factory=dict)
    """Data addresses, by title."""


@dataclasses.dataclass(frozen=True)
class Answers:
    overview: str
    unit: str
    """What the classes count."""
    classes: list[ByClass]
    samples: list[Sample]


def answers(result: Result) -> Answers:
    evidence = result.evidence
    count = max(_MOST_VALUES // evidence.before[0].numel(), 1)
    before, after, labels = evidence.before[:count], evidence.after[:count], evidence.labels[:count]
    task = Task(before, labels)
    if task.binary or (evidence.classifies and task.classifies):
        found, shown = _of_classes(result, task, before, after, labels)
    else:
        found, shown = _of_values(before, after, labels if evidence.source.labelled else None)
    if shown and not evidence.source.streamed:  # a stream would have to be read again
        inputs = evidence.source.take(shown).inputs
        for row, sample in enumerate(found.samples):
            _show_input(sample, inputs, row, result.preprocessing)
    return found


def _of_classes(
    result: Result, task: Task, before: Tensor, after: Tensor, labels: Tensor
) -> tuple[Answers, list[int]]:
    source = result.evidence.source
    known = source.classes or result.preprocessing.get("classes") or []
    names = [str(name) for name in (known if len(known) == task.classes else range(task.classes))]
    if task.binary:
        old, new = ((x.flatten() > 0.5 * task.sigmoid).long() for x in (before, after))
        truth = labels.flatten().long()
    else:
        old, new = (x.max(task.axis).indices for x in (before, after))
        truth = labels.max(task.axis).indices if labels.is_floating_point() else labels.long()
    counted = (truth >= 0) & (truth < task.classes)
    totals, *rights = (
        truth[counted & chosen].bincount(minlength=task.classes).tolist()
        for chosen in (counted, old == truth, new == truth)
    )
    classes = [
        ByClass(name, total, 100 * a / total, 100 * b / total)
        for name, total, a, b in zip(names, totals, *rights, strict=True)
        if total
    ]
    changed = counted & (old != new)
    broken, mended = changed & (old == truth), changed & (new == truth)
    unit = {1: "samples", 2: "positions"}.get(truth.dim(), "pixels")
    overview = f"The answer changed on {int(changed.sum()):,} of {sum(totals):,} held-out {unit}"
    if source.labelled and changed.any():
        overview += f": {int(broken.sum()):,} became wrong and {int(mended.sum()):,} became right"

    if truth.dim() == 1:
        kinds = {"now wrong": broken, "now right": mended, "still wrong": changed & ~broken & ~mended}
        # The kinds take turns, so that the few shown hide none of them.
        turns = sorted(
            (turn, place, row, kind)
            for place, (kind, chosen) in enumerate(kinds.items())
            for turn, row in enumerate(chosen.nonzero()[:_MOST_SHOWN, 0].tolist())
        )
        rows = {row: kind for _, _, row, kind in sorted(turns[:_MOST_SHOWN], key=lambda turn: turn[1])}
        told = {"label": truth} if source.labelled else {}
        told |= {"before": old, "after": new}
        samples = [
            Sample({key: names[int(x[row])] for key, x in told.items()}, kind if source.labelled else "")
            for row, kind in rows.items()
        ]
        return Answers(f"{overview}.", unit, classes, samples), list(rows)

    shares = changed.flatten(1).float().mean(1)
    shown = _largest(shares, _MOST_SHOWN // 2)
    samples = [Sample({f"{unit} changed": f"{shares[row]:.1%}"}) for row in shown]
    for row, sample in zip(shown, samples, strict=True):
        if truth.dim() == 3:
            sample.pictures = {"before": _class_map(old[row]), "after": _class_map(new[row])}
    return Answers(f"{overview}.", unit, classes, samples), shown


def _of_values(before: Tensor, after: Tensor, labels: Tensor | None) -> tuple[Answers, list[int]]:
    moves = (after - before).float().reshape(len(before), -1).square().mean(1).sqrt()
    overview = (
        f"On {len(before):,} held-out samples the outputs moved by {moves.square().mean().sqrt():.3g} "
        f"(root mean square). The original's own standard deviation is {before.float().std():.3g}."
    )
    told = {"label": labels, "before": before, "after": after}
    shown = _largest(moves, _MOST_SHOWN)
    samples = [
        Sample({key: _numbers(x[row]) for key, x in told.items() if x is not None}, f"moved {moves[row]:.3g}")
        for row in shown
    ]
    return Answers(overview, "samples", [], samples), shown


def _largest(values: Tensor, count: int) -> list[int]:
    top = values.topk(min(count, len(values)))
    return top.indices[top.values > 0].tolist()


def _numbers(values: Tensor, most: int = 4) -> str:
    flat = values.flatten()
    return ", ".join([*(f"{value:.3g}" for value in flat[:most].tolist()), *["…"] * (len(flat) > most)])


def _show_input(sample: Sample, inputs: Any, row: int, record: Preprocessing) -> None:
    """As its sentence, its picture or its first numbers."""
    first = tensors(inputs)[0][row : row + 1]
    if "tokenizer" in record and isinstance(inputs, dict) and "input_ids" in inputs:
        text = tokenizer(record["tokenizer"]).decode(inputs["input_ids"][row], skip_special_tokens=True)
        sample.text = text if len(text) <= 300 else f"{text[:300]}…"
    elif (picture := _picture(first, record)) is not None:
        sample.pictures = {"input": _address(picture, Image.Resampling.BILINEAR)} | sample.pictures
    else:
        sample.text = f"[{_numbers(first, 8)}]"


def _picture(batch: Tensor, record: Preprocessing) -> Tensor | None:
    """(H, W, 3) bytes, if this batch of one is an image."""
    if batch.dim() != 4 and not ("layout" in record and pixels.may_be_images(batch, record)):
        return None
    planes = pixels.to_planes(batch.float(), pixels.layout_of(batch, record), record)[0]
    if len(planes) not in pixels.CHANNEL_COUNTS:
        return None
    if "divisor" in record:
        mean, std = (torch.tensor(record.get(key, x)).view(-1, 1, 1) for key, x in (("mean", 0), ("std", 1)))
        planes = (planes * std + mean) * record["divisor"]
    else:
        planes = 255 * (planes - planes.min()) / (planes.max() - planes.min()).clamp(min=1e-9)
    return planes[:3].round().clamp(0, 255).byte().expand(3, -1, -1).permute(1, 2, 0)


def _class_map(classes: Tensor) -> str:
    colours = torch.tensor([ImageColor.getrgb(colour) for colour in plots.COLOURS[:-1]])
    palette = torch.cat([colours, colours // 2, colours // 2 + 127, torch.full((1, 3), 235)]).roll(1, 0)
    return _address(palette[classes % len(palette)].byte(), Image.Resampling.NEAREST)


def _address(picture: Tensor, resampling: Image.Resampling) -> str:
    image, file = Image.fromarray(picture.contiguous().numpy()), io.BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL), resampling)
    image.save(file, "png")
    return data_address("image/png", file.getvalue())


def data_address(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
