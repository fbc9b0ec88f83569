"""Evidence of the pixel scale that a trained model expects, for when nobody has said.

A wrong scale raises no error: it only lowers the accuracy. So the usual scales are compared on a few images,
by the statistics that the model's first batch norm remembers, or else by its answers.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from netslim.calls import pick
from netslim.data import pixels, probe
from netslim.data.source import Preprocessing, Source
from netslim.errors import NetslimError

UNIT: Preprocessing = {"divisor": 255, "mean": [0.0], "std": [1.0]}
"""To [0, 1], as with torchvision's ToTensor."""
BYTES: Preprocessing = {"divisor": 1, "mean": [0.0], "std": [1.0]}
IMAGENET: Preprocessing = {"divisor": 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_SIGNED: Preprocessing = {"divisor": 255, "mean": [0.5], "std": [0.5]}

Scaled = Callable[[Preprocessing], Tensor]


def expected_scale(model: Any, source: Source, current: Preprocessing, use_answers: bool) -> Preprocessing:
    """`current`, the scale of the source's inputs, or `BYTES` where the model clearly wants that instead.

    A mean and a deviation cannot be found exactly, so a model that wants them is an error.
    """
    count = min(max(2**21 // source.head(1).inputs.numel(), 32), 128)  # type: ignore[union-attr]
    inputs, labels = source.head(count) if source.streamed else source.sample(count).head(count)
    assert isinstance(inputs, Tensor)
    layout, white = pixels.layout_of(inputs, {}), 255 / current["divisor"]
    planes = pixels.to_planes(inputs, layout, {}) / white
    moments = {"mean": planes.mean((0, 2, 3)), "std": planes.std((0, 2, 3)).clamp_min(0.01)}
    own = UNIT | {key: [round(each, 3) for each in value.tolist()] for key, value in moments.items()}
    usual = [UNIT, BYTES, _SIGNED, *[IMAGENET] * (planes.shape[1] == 3), own]
    scales = [current, *(scale for scale in usual if scale != current)]

    def scaled(scale: Preprocessing) -> Tensor:
        return pixels.Normalise(scale | {"layout": layout}, layout, white, resize=False)(inputs)

    best = _by_batch_norm(model, scales, scaled)
    if best is None and use_answers:
        best = _by_answers(model, scales, scaled, labels)
    if best is None or best is current or best is BYTES:
        return best or current
    mean, std = (",".join(map(str, best[key])) for key in ("mean", "std"))
    raise NetslimError(
        f"{source.name} holds raw pixels, and the model does not expect them in [0, {white:g}]. Give the "
        f"scale that it was trained with, as options or to netslim.load: --mean {mean} --std {std} fits best "
        f"here. To keep [0, {white:g}], give --divisor {current['divisor']}."
    )


class _Seen(Exception):
    """Carries a layer's input out of the model, so that the rest need not run."""


def _by_batch_norm(model: Any, scales: list[Preprocessing], scaled: Scaled) -> Preprocessing | None:
    norms = probe.layers(model, nn.BatchNorm1d, nn.BatchNorm2d)
    if not norms or norms[0].running_var is None or norms[0].num_features < 8:
        return None
    mean, variance = norms[0].running_mean.cpu().float(), norms[0].running_var.cpu().float() + norms[0].eps

    def stop(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        raise _Seen(arguments[0].transpose(0, 1).flatten(1).cpu().float())

    distances, likeness = [], []
    with contextlib.ExitStack() as stack:
        stack.enter_context(norms[0].register_forward_pre_hook(stop))
        for scale in scales if variance.std() > 0 else ():  # a new layer remembers nothing
            try:
                probe.run(model, scaled(scale)[:32])
            except _Seen as seen:
                spread = (seen.args[0].var(1) + norms[0].eps).log()
                shift = (seen.args[0].mean(1) - mean) / variance.sqrt()
                distances.append(float((spread - variance.log()).abs().median() + shift.abs().median()))
                likeness.append(float(torch.corrcoef(torch.stack([spread, variance.log()]))[0, 1]))
    best = min(range(len(distances)), key=distances.__getitem__, default=None)
    if best is None or not (likeness[best] > 0.8 and distances[best] < 0.8):
        return None  # these statistics do not come from images like these
    return scales[best if distances[0] > distances[best] + 1 else 0]


def _by_answers(model: Any, scales: list[Preprocessing], scaled: Scaled, labels: Tensor | None) -> Any:
    def answers(scale: Preprocessing) -> Tensor:
        return pick(probe.run(model, scaled(scale))).cpu().float()

    first = answers(scales[0])
    if first.dim() != 2 or first.shape[1] < 2:
        return None
    # Inputs that are a hundred times too large keep most answers, but make them absurdly certain.
    probabilities = bool((first >= 0).all()) and torch.allclose(first.sum(1), torch.ones(()), atol=1e-3)
    top = (first.log() if probabilities else first).clamp_min(-1e4).topk(2).values
    coarse = probabilities and not isinstance(model, nn.Module)  # an int8 softmax is always that certain
    absurd = scales[0] is BYTES and not coarse and (top[:, 0] - top[:, 1]).median() > 80
    if labels is None or labels.dim() != 1:
        return UNIT if absurd else None
    right = first.argmax(1) == labels
    if right.float().mean() > 0.85 and not absurd:
        return None
    others = [answers(scale).argmax(1) == labels for scale in scales[1:]]
    best = max(range(len(others)), key=lambda place: int(others[place].sum()))
    # A sign test, at a level that chance reaches once in 30,000 tries; and no mere guess of one class.
    gained, lost = int((others[best] & ~right).sum()), int((right & ~others[best]).sum())
    guess = int(labels.unique(return_counts=True)[1].max())
    informed = int(others[best].sum()) > guess + 0.2 * len(labels)
    return scales[best + 1] if absurd or (informed and gained - lost > 4 * (gained + lost) ** 0.5) else None
