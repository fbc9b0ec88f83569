"""Training a cut network back to the original's accuracy, in the way that suits the time and the cut."""

import contextlib
import copy
import functools
import math
import time
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.functional import mse_loss

from netslim.graph import Network
from netslim.graph.blocks import blocks, calls_by_layer
from netslim.graph.cost import BATCH_NORMS, WEIGHTED, count_macs, count_parameters
from netslim.graph.sizes import shape
from netslim.search.contest import Contest
from netslim.training import Teacher, distill, evaluate, train
from netslim.training.features import INPUT, LAST

_RELEARNING_SAMPLES = 300_000  # about what a small network needs to be trained anew
_MANY_LABELS = 10_000
_MOST_FEATURES = 12
_MAPPING_SHARE = 0.3  # of the MACs
_UNDERFITTED = 5.0  # percent of its training labels that the original gets wrong
_TRIAL_SHARE = 0.12  # of the first round, for each way of training
_FEATURE_WEIGHT = 500.0  # for a network of the original's size
_FEATURELESS = 0.15  # of the original's cost: what is left cannot hold its features
_STEP_SECONDS = 0.015  # shorter steps spend their time in Python


class Recovery:
    """A short recovery imitates the original's inner features. With time to relearn, its answers will do.

    An original that misses many of its own training labels may have less to teach than they do.
    """

    def __init__(self, original: Network, contest: Contest) -> None:
        self.original, self.contest, self.options = original, contest, contest.options
        self.teacher, self.runs = Teacher(original), 0
        # Samples a second in the latest training. A step costs about three of the file's passes.
        self.pace = 1e3 * self.options.batch_size / (3 * contest.bench.dense.candidate.ms)
        source, missed = contest.bench.training, 0.0
        labelled = source.labelled and contest.selection.task.classifies
        if labelled and min(len(source), self.pace * contest.deadline.seconds / 1.5) >= _MANY_LABELS:
            missed = 100 - (evaluate(original, source.sample(300), output=self.options.output).top1 or 100)
        self.label_weight = min(max(0.04 * missed, 0.1), 0.6) if labelled else 0.0
        self.gain = missed / 8 if missed > _UNDERFITTED and not self.relearns else 0.0
        """The points that training on the labels is expected to add to the original's accuracy."""
        self.taught: bool | None = None if self.gain else True
        """Whether to learn from the original, and not from the labels alone. None until both are tried."""
        self.keeps_norms = self.relearns
        """Whether batch norms train. They allow large steps; folded ones are quicker, and lose nothing."""

    @property
    def relearns(self) -> bool:
        """Whether there is time to learn the task anew, and not only to recover what a cut disturbed."""
        return self.pace * self.contest.deadline.seconds >= _RELEARNING_SAMPLES

    def train(self, network: Network, seconds: float, kept: float) -> None:
        """`kept` is the network's share of the original's cost."""
        end = time.monotonic() + seconds
        if self.taught is None and seconds > 0:
            self.taught = self._teaching_wins(network, _TRIAL_SHARE * seconds, kept)
        if (seconds := end - time.monotonic()) > 0:
            self._fit(network, seconds, kept, bool(self.taught))

    def _teaching_wins(self, network: Network, seconds: float, kept: float) -> bool:
        """Train in both ways, and leave `network` as the winner made it."""
        other = copy.deepcopy(network)
        self._fit(network, seconds, kept, taught=True)
        self._fit(other, seconds, kept, taught=False)
        taught, alone = map(self.contest.measure, (network, other))
        # Imitation is quick at first and then levels off at the original, so it must lead clearly.
        if taught.smooth < alone.smooth - alone.smooth_error:
            return True
        network.load_state_dict(other.state_dict())
        self.contest.deadline.say("Training on the labels alone, which teach more than the original.")
        return False

    def _fit(self, network: Network, seconds: float, kept: float, taught: bool) -> None:
        source, began = self.contest.bench.training, time.monotonic()
        device = next(network.parameters()).device
        recipe: dict[str, Any] = {} if self.contest.selection.task.classifies else {"loss": mse_loss}
        size = 2 ** round(math.log2(min(max(self.pace * _STEP_SECONDS, 32), 256, len(source))))
        # The default rate grows as networks shrink, which only large batches can bear.
        bearable = (size / 32) ** 0.5 * (count_parameters(network) / 5e5) ** 0.4
        recipe["lr_factor"] = min(bearable, 1.0)
        imitates = taught and kept > _FEATURELESS and not self.relearns
        if imitates:
            # Inner features teach far more than one answer a sample does.
            weight = _FEATURE_WEIGHT * kept**2 * (1 - self.label_weight) ** 3
            recipe |= {"features": self._features(network), "feature_weight": weight}
        # Labels that disagree with the original make the steps noisy.
        recipe["lr_factor"] *= 0.6 if self.gain else 1.5 if imitates else 1
        learn = functools.partial(distill, teacher=self.teacher, label_weight=self.label_weight)
        self.runs += 1
        with _steady(network, (nn.Embedding,) if self.keeps_norms else (nn.Embedding, *BATCH_NORMS)):
            history = (learn if taught else train)(
                network,
                data=source,
                seconds=seconds,
                batch_size=size,
                optimizer="muon",
                output=self.options.output,
                seed=self.options.seed * 100 + self.runs,
                device=device,
                progress=self.options.progress,
                on_interrupt="raise",
                **recipe,
            )
        self.pace = sum(epoch.train.samples for epoch in history.epochs) / (time.monotonic() - began)

    def _features(self, network: Network) -> dict[str, str]:
        """The streams into residual blocks, or else into layers, by their names here and in the original."""
        ours, theirs = calls_by_layer(network), calls_by_layer(self.original)
        readers = [block.layers[0] for block in blocks(network) if block.layers]
        readers = readers or [name for name in ours if isinstance(network.get_submodule(name), WEIGHTED)][1:]
        pairs, macs = {}, {}
        for name in readers:
            old = name
            while old and old not in theirs:  # a factored layer is named for the one that it replaced
                old = old.rpartition(".")[0]
            here, there = (shape(calls[0].all_input_nodes[0]) for calls in (ours[name], theirs[old]))
            if len(here) != 3 or (here[1] == 1) == (there[1] == 1):  # both have all tokens, or one
                pairs[name + INPUT], axis = old + INPUT, 1 if len(here) > 3 else -1
                macs[name + INPUT] = math.prod(here[1:]) * there[axis] * (here[axis] != there[axis])
        # A narrowed stream is compared through a linear map, and those must not cost much.
        spare = _MAPPING_SHARE * count_macs(network, self.contest.bench.example)
        step = max(math.ceil(len(pairs) / _MOST_FEATURES), math.ceil(sum(macs.values()) / spare), 1)
        norms = [name for name in ours if isinstance(network.get_submodule(name), nn.LayerNorm)]
        last = norms[-1] if norms else LAST
        return dict(list(pairs.items())[step // 2 :: step]) | {last: last}


@contextlib.contextmanager
def _steady(network: Network, frozen: tuple[type[nn.Module], ...]) -> Iterator[None]:
    """No dropout, since the network is short of capacity. Layers of the `frozen` kinds do not train."""
    rates = {
        layer: layer.p for layer in network.modules() if isinstance(layer, nn.modules.dropout._DropoutNd)
    }
    layers = (layer for layer in network.modules() if isinstance(layer, frozen))
    held = [p for layer in layers for p in layer.parameters(recurse=False) if p.requires_grad]
    try:
        for layer in rates:
            layer.p = 0.0
        for parameter in held:
            parameter.requires_grad_(False)
        yield
    finally:
        for layer, rate in rates.items():
            layer.p = rate
        for parameter in held:
            parameter.requires_grad_()
