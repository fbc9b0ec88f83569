"""Evidence of the pixel scale that a trained model expects, for when nobody has said.

A wrong scale raises no error: it only lowers the accuracy. So the usual scales are compared on a few images,
by the statistics that the model's first batch norm remembers, or else by its answers.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from netslim.calls import Inputs, map_tensors, pick, tensors
from netslim.data import pixels, probe
from netslim.data.source import Preprocessing, Source
from netslim.errors import NetslimError

UNIT: Preprocessing = {"divisor": 255, "mean": [0.0], "std": [1.0]}
"""To [0, 1], as with torchvision's ToTensor."""
BYTES: Preprocessing = {"divisor": 1, "mean": [0.0], "std": [1.0]}
IMAGENET: Preprocessing = {"divisor": 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_SIGNED: Preprocessing = {"divisor": 255, "mean": [0.5], "std": [0.5]}

# From small ReLU, tanh and layer-norm networks trained on each scale. At their own, a logit deviates over the
# samples by 1 to 14 (under 0.6 before training), and others seldom add over 0.13 to `_distinctness`.
_TRAINED_SPREAD, _ABSURD_SPREAD, _DISTINCTNESS_GAIN = 0.9, 35, 0.15
_ERRORS_SAVED = 0.12
_Z = 3.5  # chance passes this many standard errors once in 4,000 tries

Scaled = Callable[[Preprocessing, int], Inputs]
"""The first so many samples, at a scale."""


def images_in(inputs: Inputs) -> Tensor | None:
    """The tensor among a batch's inputs that may hold pixels."""
    floats = [tensor for tensor in tensors(inputs) if tensor.is_floating_point()]
    found = (x for x in floats if x.dim() == 4 or (len(floats) == 1 and pixels.may_be_images(x, {})))
    return next(found, None)


def expected_scale(model: Any, source: Source, current: Preprocessing, use_answers: bool) -> Preprocessing:
    """`current`, the scale of the source's images, or `BYTES` where the model clearly wants that instead.

    A mean and a deviation cannot be found exactly, so a model that wants them is an error.
    """
    count = min(max(2**21 // sum(map(Tensor.numel, tensors(source.head(1).inputs))), 32), 512)
    inputs, labels = source.head(count) if source.streamed else source.sample(count).head(count)
    images = images_in(inputs)
    assert images is not None
    layout, white = pixels.layout_of(images, {}), 255 / current["divisor"]
    planes = pixels.to_planes(images, layout, {})
    moments = {"mean": planes.mean((0, 2, 3)) / white, "std": (planes.std((0, 2, 3)) / white).clamp_min(0.01)}
    own = UNIT | {key: [round(each, 3) for each in value.tolist()] for key, value in moments.items()}
    usual = [UNIT, BYTES, _SIGNED, *[IMAGENET] * (planes.shape[1] == 3), own]
    scales = [current, *(scale for scale in usual if scale != current)]

    def scaled(scale: Preprocessing, count: int) -> Inputs:
        normalise = pixels.Normalise(scale | {"layout": layout}, layout, white, resize=False)
        return map_tensors(lambda x: normalise(x[:count]) if x is images else x[:count], inputs)

    best = _by_batch_norm(model, scales, scaled)
    if best is None and use_answers:
        best = _by_answers(model, scales, scaled, labels, len(images))
    if best is None or best is current or best is BYTES:
        return best or current
    mean, std = (",".join(map(str, best[key])) for key in ("mean", "std"))
    options = "--divisor 255" if best is UNIT else f"--mean {mean} --std {std}"
    raise NetslimError(
        f"{source.name} holds raw pixels, and the model does not expect them in [0, {white:g}]. Scale them "
        f"as in its training, or give that scale as options or to netslim.load: {options} fits best here. "
        f"To keep [0, {white:g}], give --divisor {current['divisor']}."
    )


class _Seen(Exception):
    """Carries a layer's input out of the model, so that the rest need not run."""


def _by_batch_norm(model: Any, scales: list[Preprocessing], scaled: Scaled) -> Preprocessing | None:
    norms = probe.layers(model, nn.BatchNorm1d, nn.BatchNorm2d)
    if not norms or norms[0].running_var is None or norms[0].num_features < 8:
        return None
    mean, variance = norms[0].running_mean.cpu().float(), norms[0].running_var.cpu().float() + norms[0].eps
    if not variance.std() > 0:  # a new layer remembers nothing, and its model has learnt no scale
        return scales[0]

    def stop(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        raise _Seen(arguments[0].transpose(0, 1).flatten(1).cpu().float())

    distances, likeness = [], []
    with contextlib.ExitStack() as stack:
        stack.enter_context(norms[0].register_forward_pre_hook(stop))
        for scale in scales:
            try:
                probe.run(model, scaled(scale, 32))
            except _Seen as seen:
                spread = (seen.args[0].var(1) + norms[0].eps).log()
                shift = (seen.args[0].mean(1) - mean) / variance.sqrt()
                distances.append(float((spread - variance.log()).abs().median() + shift.abs().median()))
                likeness.append(float(torch.corrcoef(torch.stack([spread, variance.log()]))[0, 1]))
    best = min(range(len(distances)), key=distances.__getitem__, default=None)
    if best is None or not (likeness[best] > 0.8 and distances[best] < 0.8):
        return None  # these statistics do not come from images like these
    return scales[best if distances[0] > distances[best] + 1 else 0]


def _by_answers(
    model: Any, scales: list[Preprocessing], scaled: Scaled, labels: Tensor | None, count: int
) -> Preprocessing | None:
    def answers(scale: Preprocessing, count: int) -> Tensor:
        return _logits(pick(probe.run(model, scaled(scale, count))).cpu().float(), model)

    few = min(max(count // 8, 16), count)
    if few < 4:
        return None
    first = answers(scales[0], few)
    # Inputs that are a hundred times too large keep most answers, but make them absurdly certain.
    restores = first.shape == getattr(images_in(scaled(scales[0], few)), "shape", None)
    absurd = scales[0] is BYTES and not restores and not _spread(first) < _ABSURD_SPREAD
    if first.dim() != 2 or first.shape[1] < 2:
        return UNIT if absurd else None
    labels = labels if labels is not None and labels.dim() == 1 else None
    trials = [(scale, answers(scale, few)) for scale in scales[1:]]
    if absurd:
        return max(trials, key=lambda trial: float(_merit(trial[1], labels).mean()))[0]
    # Most scales are plainly no better, and only the others are worth the remaining samples.
    rivals = [scale for scale, theirs in trials if _is_better(theirs, first, labels, sure=False)]
    first = answers(scales[0], count) if rivals else first
    trials = [(scale, answers(scale, count)) for scale in rivals]
    trials = [trial for trial in trials if _is_better(trial[1], first, labels, sure=True)]
    return max(trials, key=lambda trial: float(_merit(trial[1], labels).mean()))[0] if trials else None


def _logits(outputs: Tensor, model: Any) -> Tensor:
    if outputs.dim() != 2 or outputs.shape[1] < 2:
        return outputs
    probabilities = (outputs >= 0).all() and torch.allclose(outputs.sum(1), torch.ones(()), atol=1e-3)
    # An int8 softmax is always certain, so only its order counts.
    coarse = not isinstance(model, nn.Module) and torch.equal(outputs * 256, (outputs * 256).round())
    outputs = outputs.log().clamp_min(-200) if probabilities and not coarse else outputs
    return outputs - outputs.mean(1, keepdim=True)


def _spread(logits: Tensor) -> float:
    return float(logits.std(0).mean())


def _distinctness(logits: Tensor) -> Tensor:
    """How far each sample's answer is from the average one. The mean is their mutual information.

    With logits brought to one size, it follows accuracy and needs no labels.
    """
    logs = (3 * logits / logits.std().clamp_min(1e-12)).log_softmax(1)
    return (logs.exp() * (logs - logs.logsumexp(0) + math.log(len(logs)))).sum(1)


def _merit(logits: Tensor, labels: Tensor | None) -> Tensor:
    return _distinctness(logits) if labels is None else (logits.argmax(1) == labels[: len(logits)]).float()


def _is_better(theirs: Tensor, ours: Tensor, labels: Tensor | None, sure: bool) -> bool:
    """Whether another scale's logits beat those of the current one: beyond doubt if `sure`, else perhaps."""

    def wins(gains: Tensor, least: float) -> bool:
        gain, error = float(gains.mean()), float(gains.std()) / len(gains) ** 0.5
        return gain > max(least, _Z * error) if sure else gain > 0 and gain + error > least

    # An untrained model answers faintly, or alike for every sample, at each scale.
    apart, most = _distinctness(theirs), math.log(min(theirs.shape))
    trained = _TRAINED_SPREAD < _spread(theirs) < _ABSURD_SPREAD
    trained &= not sure or (len(ours) >= 32 and float(apart.mean()) > 0.4 * most)
    distinct = trained and wins(apart - _distinctness(ours), _DISTINCTNESS_GAIN)
    if labels is None:
        return distinct
    right, already = _merit(theirs, labels), _merit(ours, labels)
    guess = float(labels.unique(return_counts=True)[1].max()) / len(labels)
    if sure and right.mean() < guess + min(0.1, (1 - guess) / 2):
        return False
    no_worse = not sure or bool(right.sum() >= already.sum())
    return (distinct and no_worse) or wins(right - already, _ERRORS_SAVED * float(1 - already.mean()))
