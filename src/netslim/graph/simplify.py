"""Removing what cannot affect the outputs, and saying why the rest stayed."""

import numpy as np
from torch import fx, nn

from netslim.calls import Inputs, move_to
from netslim.graph.capture import capture_copy, precision
from netslim.graph.copying import copy_of
from netslim.graph.network import Network
from netslim.graph.nodes import operands_of
from netslim.graph.plan import Analysis
from netslim.graph.rewrite import rewrite
from netslim.graph.rules import Embedding, Weighted
from netslim.graph.sizes import is_tensor, shape
from netslim.graph.tidy import fold_batch_norms, remove_needless_relus
from netslim.graph.tracing import exportable
from netslim.graph.units import Keep, indices, select
from netslim.graph.verify import verify


def simplify(
    model: nn.Module, example: Inputs, *, fold_norms: bool = False, drop_outputs: bool = False
) -> nn.Module:
    """The same function without its dead channels, heads and branches.

    The result is a new module in eval mode, with the original layer names. It is called like `model`,
    and has been compared with it. Inputs that it may be wrong for raise a `NetslimError`.

    Args:
        model: Any module that `torch.export` can trace. It is not changed.
        example: A tensor, a tuple of arguments or a dict of keyword arguments.
        fold_norms: Merge batch norms into the layers before them. Faster, but harder to train further.
        drop_outputs: Also remove constant channels from the outputs. The result's `kept_outputs` then
            lists, for each output tensor, the channels that remain.

    Example:
        >>> torch.nn.utils.prune.ln_structured(model.conv1, "weight", amount=0.5, n=1, dim=0)
        >>> small = netslim.simplify(model, torch.randn(1, 1, 28, 28))
    """
    original = exportable(model)
    small = _shrink(original, capture_copy(original, example), example, fold_norms, drop_outputs)
    if type(original) in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d) and len(small.graph.nodes) == 3:
        (layer,) = small.children()  # a bare layer comes back as one
        vars(layer).update({key: value for key, value in vars(small).items() if key == "kept_outputs"})
        return layer
    return small


def shrink(network: Network, example: Inputs, fold_norms: bool = False) -> Network:
    """`simplify` for a captured network whose weights were edited. It needs no new trace, so it is quick."""
    copy = copy_of(network)
    assert isinstance(copy, Network)
    return _shrink(copy, copy, example, fold_norms, False)


def _shrink(
    original: nn.Module, network: Network, example: Inputs, fold_norms: bool, drop_outputs: bool
) -> Network:
    analysis = Analysis(network)
    results = list(filter(is_tensor, operands_of(network.graph.output_node())))
    outputs = {node: _live_channels(analysis, node) if drop_outputs else {} for node in results}
    small = rewrite(analysis, analysis.steps(outputs))
    remove_needless_relus(small)
    if fold_norms:
        fold_batch_norms(small)
    keeps = [outputs[node] for node in results]
    verify(original, small, move_to(network, example), precision(network), keeps)
    if drop_outputs:
        kept = [next((index.tolist() for index in keep.values()), None) for keep in keeps]
        vars(small)["kept_outputs"] = kept
    return small


def _live_channels(analysis: Analysis, node: fx.Node) -> Keep:
    if len(axes := analysis.axes(node)) != 1:
        return {}
    alive = np.flatnonzero(analysis.known(node).isnan().flatten())
    return {axes[0]: alive if len(alive) else np.arange(1)}


def explain(network: Network) -> dict[str, str]:
    """For each layer with constant output channels that `simplify` keeps: which they are, and why."""
    analysis = Analysis(network)
    reasons: dict[fx.Node, str] = {}
    found = {}
    for node, step in reversed(analysis.steps().items()):
        rule = analysis.rules[node]
        layer = isinstance(rule, Weighted | Embedding)
        for source, read in step.reads:
            if (
                read is not None
                and is_tensor(source)
                and not select(analysis.known(source), read).isnan().all()
            ):
                reasons.setdefault(source, rule.reason if layer else reasons.get(node, rule.reason))
        if isinstance(rule, Weighted | Embedding):
            rows = indices(step.keep, rule.axis, shape(node))
            dead = rows[~analysis.known(node).flatten().isnan().numpy()[rows]]
            if len(dead):
                listed = ", ".join(map(str, dead[:8])) + (", ..." if len(dead) > 8 else "")
                found[str(node.target)] = (
                    f"{len(dead)} constant channels stay ({listed}): {reasons.get(node, rule.reason)}"
                )
    return dict(reversed(found.items()))
