"""What a model's outputs and its labels mean, and the losses that follow from that."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from netslim.data.validate import IGNORED
from netslim.errors import NetslimError, brief
from netslim.training.recipe import Loss, Recipe


def class_axis(outputs: Tensor) -> int:
    """Classes come second in images (N, C, H, W), and last otherwise, as in tokens (N, T, C)."""
    return 1 if outputs.dim() > 3 else -1


def are_probabilities(outputs: Tensor, axis: int) -> bool:
    if outputs.dim() < 2 or outputs.shape[axis] < 2 or not outputs.is_floating_point() or outputs.min() < 0:
        return False
    # A softmax in int8 loses up to half a level on each class.
    rounded = any(((outputs * levels).round() - outputs * levels).abs().max() < 0.01 for levels in (255, 256))
    slack = min(0.005 + outputs.shape[axis] / 510, 0.9) if rounded else 0.005
    return bool((outputs.sum(axis) - 1).abs().max() <= slack)


def as_logits(outputs: Tensor) -> Tensor:
    """Class scores as logits: the logarithm of probabilities, and anything else as it is."""
    return _log(outputs.float()) if are_probabilities(outputs, class_axis(outputs)) else outputs


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(1e-30).log()


class Task:
    """How to compare outputs with labels, decided once from a few of each."""

    def __init__(self, outputs: Tensor, labels: Tensor | None, loss: Loss | None = None) -> None:
        self.axis = class_axis(outputs)
        self.classes = outputs.shape[self.axis] if outputs.dim() > 1 else 1
        self.classifies = self.classes > 1 and (labels is None or self._find_classes(outputs, labels))
        same_size = labels is not None and labels.numel() == outputs.numel()
        floats = labels is not None and labels.is_floating_point()
        single = same_size and outputs.numel() == len(outputs)
        self.binary = single and (_is_binary_entropy(loss) if loss else not floats)
        """One output, a logit or a sigmoid, for labels of 0 and 1."""
        self.counts = self.classifies or self.binary
        self.classes = 2 if self.binary else self.classes
        self.see(outputs)
        self.user_loss = copy.deepcopy(loss).to(outputs.device) if _has_buffers(loss) else loss  # type: ignore[union-attr]
        self.takes_logits = is_cross_entropy(loss)
        self.ignored = getattr(loss, "ignore_index", IGNORED)
        self.regresses = not self.classifies and same_size
        self.has_loss = bool(loss) or self.counts or (same_size and floats)
        self.shapes = f"outputs of shape {tuple(outputs.shape)}" + (
            "" if labels is None else f" with {labels.dtype} labels of shape {tuple(labels.shape)}"
        )

    def see(self, outputs: Tensor) -> None:
        """Note whether the model has already turned its logits into probabilities."""
        self.softmax = self.classifies and are_probabilities(outputs.detach(), self.axis)
        self.sigmoid = self.binary and _squashed(outputs)

    def _find_classes(self, outputs: Tensor, labels: Tensor) -> bool:
        if labels.shape == outputs.shape:
            return are_probabilities(labels, self.axis)
        for axis in (self.axis, 1, -1):
            if not labels.is_floating_point() and labels.shape == outputs.movedim(axis, -1).shape[:-1]:
                self.axis, self.classes = axis, outputs.shape[axis]
                return True
        return False

    def require_loss(self) -> None:
        if not self.has_loss:
            raise NetslimError(
                f"No default loss compares {self.shapes}. Give one class index for each row of outputs, "
                "or pass loss=, such as torch.nn.functional.binary_cross_entropy_with_logits."
            )

    def check(self, labels: Tensor | None) -> None:
        """A label out of range would be an obscure error on a CPU, and would end the process on a GPU."""
        if labels is None or labels.is_floating_point() or not self.counts or self.user_loss:
            return
        low, high = map(int, labels.aminmax())
        if high >= self.classes or (low < 0 and bool(((labels < 0) & (labels != IGNORED)).any())):
            raise NetslimError(
                f"The labels run from {low} to {high}, but the model has {self.classes} classes. Number the "
                f"classes from 0, and mark samples or pixels that should not count with {IGNORED}."
            )

    def rows(self, scores: Tensor) -> Tensor:
        """(samples x positions, classes)."""
        return scores if scores.dim() == 2 else scores.movedim(self.axis, -1).flatten(0, -2)

    def logits(self, outputs: Tensor) -> Tensor:
        return self.rows(_log(outputs) if self.softmax else outputs)

    def loss(self, outputs: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        if self.regresses:  # (N,) against (N, 1) would broadcast to a wrong loss
            labels = labels.reshape(outputs.shape).to(outputs.dtype)
        if self.user_loss:
            return self._users(_log(outputs) if self.softmax and self.takes_logits else outputs, labels)
        if self.binary:
            return functional.binary_cross_entropy_with_logits(self._odds(outputs), labels)
        if not self.classifies:
            return functional.mse_loss(outputs, labels)
        if labels.is_floating_point():
            return functional.cross_entropy(
                self.logits(outputs), self.rows(labels), label_smoothing=smoothing
            )
        if labels.dim() == 1:
            return functional.cross_entropy(self.logits(outputs), labels.long(), label_smoothing=smoothing)
        total = functional.cross_entropy(
            self.logits(outputs), labels.flatten().long(), label_smoothing=smoothing, reduction="sum"
        )
        return total / (labels != IGNORED).sum().clamp_min(1)  # a batch may have no labelled pixel

    def _odds(self, outputs: Tensor) -> Tensor:
        return outputs.logit(1e-7) if self.sigmoid else outputs

    def _users(self, outputs: Tensor, labels: Tensor) -> Tensor:
        assert self.user_loss
        try:
            return self.user_loss(outputs, labels).mean()
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise NetslimError(
                f"loss= failed on {self.shapes}: {brief(error)}. It must take both and return a tensor."
            ) from error

    def hits(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """How many labels are the top class, are among the top five, and count at all."""
        if self.binary:
            outputs = functional.pad(self._odds(outputs).reshape(-1, 1), (1, 0))
            labels = labels.round().long()
        scores = self.rows(outputs)
        truth = self.rows(labels).argmax(1) if labels.is_floating_point() else labels.flatten()
        top5 = scores.topk(min(5, self.classes), sorted=False).indices == truth[:, None]
        counted = truth != self.ignored
        if self.user_loss:  # it may skip labels of its own, such as 255
            counted &= (truth >= 0) & (truth < self.classes)
        return (torch.stack([scores.argmax(1) == truth, top5.any(1), counted]) & counted).sum(1)


def is_cross_entropy(loss: Loss | None) -> bool:
    return loss is functional.cross_entropy or isinstance(loss, nn.CrossEntropyLoss)


def _is_binary_entropy(loss: Loss) -> bool:
    functions = (functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits)
    return loss in functions or isinstance(loss, nn.BCELoss | nn.BCEWithLogitsLoss)


def _squashed(outputs: Tensor) -> bool:
    """Whether these come from a sigmoid. New logits can lie in [0, 1] too, so ask autograd first."""
    node = outputs.grad_fn
    if node is None:
        return bool(((outputs >= 0) & (outputs <= 1)).all())
    while node and any(
        word in node.name() for word in ("View", "Squeeze", "Select", "Copy", "Clone", "Alias")
    ):
        node = node.next_functions[0][0]
    return node is not None and "Sigmoid" in node.name()


def _has_buffers(loss: Loss | None) -> bool:
    """Such as class weights, which must be on the model's device."""
    return isinstance(loss, nn.Module) and any(True for _ in loss.buffers())


def penalty_of(model: nn.Module, recipe: Recipe) -> Callable[[], Tensor] | None:
    """`l1 * sum(|w|) + l2 * sum(w^2)` over weight matrices and kernels, plus the recipe's own penalty."""
    weights = [weight for weight in model.parameters() if weight.dim() > 1 and weight.requires_grad]

    def penalty() -> Tensor:
        terms = [recipe.l1 * weight.abs().sum() for weight in weights if recipe.l1]
        terms += [recipe.l2 * weight.square().sum() for weight in weights if recipe.l2]
        return sum(terms, recipe.penalty(model) if recipe.penalty else 0)  # type: ignore[return-value]

    return penalty if recipe.penalty or (weights and (recipe.l1 or recipe.l2)) else None
