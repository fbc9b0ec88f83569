"""Turning weighted, normalising and dropout operators back into `torch.nn` layers."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from netslim.graph.network import unused_name
from netslim.graph.nodes import constant_values, named_arguments, operator_name
from netslim.graph.sizes import shape

Arguments = dict[str, Any]
Built = tuple[nn.Module, dict[str, Tensor | None]] | None
"""An empty layer and its tensors by name, or None where no layer does what the operator does."""

_CONVOLUTIONS = {
    False: (nn.Conv1d, nn.Conv2d, nn.Conv3d),
    True: (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
}


def lift_layers(graph: fx.Graph, parts: dict[str, Any], state: dict[str, Any]) -> None:
    """Replace such operators by `call_module` nodes, and add their layers to `parts`."""
    constant = constant_values(parts)
    plain = {
        x
        for n in graph.nodes
        if operator_name(n) in _BUILDERS
        for x in n.all_input_nodes
        if x.op == "get_attr"
    }
    for node in list(graph.nodes):
        name = operator_name(node)
        if name not in _BUILDERS or node.meta.get("mutable"):
            continue
        arguments = named_arguments(node)
        data = {key: arguments.pop(key) for key in _data_arguments(name, arguments)}
        held: list[fx.Node] = []
        fx.node.map_arg(arguments, held.append)
        if any(constant(source) is None for source in held):
            continue  # weights that depend on the input
        if any(source not in plain and _origin(source) in plain for source in held):
            continue  # computed from another layer's weight, and a layer of its own would untie them
        if name.endswith("_norm") and constant(data["input"]) is not None:
            continue  # it standardises a weight
        with torch.device("meta"):
            built = _BUILDERS[name](name, {**fx.node.map_arg(arguments, constant), **data})
        if built is None:
            continue
        layer, tensors = built
        trains = any(_source(source, parts).requires_grad for source in held)
        for key, tensor in tensors.items():
            if tensor is not None and key in layer._parameters and not isinstance(tensor, nn.Parameter):
                tensor = nn.Parameter(tensor.detach().clone(memory_format=torch.contiguous_format), trains)
            setattr(layer, key, tensor)
        title = _title(node, held, layer, state)
        if getattr(layer, "num_batches_tracked", None) is not None:
            count = torch.zeros((), dtype=torch.long, device=layer.running_mean.device)  # type: ignore[arg-type]
            layer.num_batches_tracked = state.get(f"{title}.num_batches_tracked", count)
        _replace(node, _register(title, layer, parts), layer, list(data.values()))


def _data_arguments(name: str, arguments: Arguments) -> list[str]:
    special = {"embedding": ["indices"], "addmm": ["mat1"], "lstm": ["input", "hx"], "gru": ["input", "hx"]}
    keys = special.get(name, [])
    return keys if keys and keys[0] in arguments else [next(iter(arguments))]


def _source(node: fx.Node, parts: dict[str, Any]) -> Tensor:
    return parts[str(_origin(node).target)]


def _origin(node: fx.Node) -> fx.Node:
    while node.op != "get_attr":
        node = node.all_input_nodes[0]
    return node


def _title(node: fx.Node, held: list[fx.Node], layer: nn.Module, state: dict[str, Any]) -> str:
    """The original layer's name, else one made from its weight's name or its operator."""
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    if not held:
        return path if path and "dropout" in kind.lower() else f"{path}.{operator_name(node)}".lstrip(".")
    weight = getattr(layer, "weight", None)
    if path and weight is not None and state.get(f"{path}.weight") is weight:
        return path  # tied layers have one weight and a name each
    names = [str(_origin(source).target) for source in held]
    owner, _, leaf = next((name for name in names if "bias" not in name), names[0]).rpartition(".")
    if leaf.startswith(("weight", "running_")):
        return owner or "layer"
    leaf = leaf.removesuffix("_weight") if leaf.endswith("_weight") else f"{leaf}_layer"
    return f"{owner}.{leaf}".lstrip(".")


def _register(title: str, layer: nn.Module, parts: dict[str, Any]) -> str:
    """Add the layer, or find it if this is another call of the same one."""

    def identity(layer: nn.Module) -> tuple[Any, ...]:
        return repr(layer), [id(tensor) for tensor in (*layer.parameters(), *layer.buffers()) if tensor.dim()]

    name = unused_name(title, {})
    if not (isinstance(parts.get(name), nn.Module) and identity(parts[name]) == identity(layer)):
        name = unused_name(name, parts)
        parts[name] = layer
    return name


def _replace(node: fx.Node, name: str, layer: nn.Module, data: list[Any]) -> None:
    graph = node.graph
    with graph.inserting_before(node):
        call = graph.call_module(name, tuple(tuple(x) if isinstance(x, list) else x for x in data))
        if isinstance(layer, nn.LSTM):  # the operator returns (y, h, c), and the layer (y, (h, c))
            hidden = graph.call_function(operator.getitem, (call, 1))
            for user in list(node.users):
                if user.args[1]:
                    user.args = hidden, user.args[1] - 1  # type: ignore[operator]
    call.meta = {key: value for key, value in node.meta.items() if key == "spec"}
    call.meta["fresh"] = isinstance(
        layer, nn.modules.conv._ConvNd | nn.Linear | nn.modules.batchnorm._BatchNorm
    )
    node.replace_all_uses_with(call)
    graph.erase_node(node)


def _convolution(name: str, a: Arguments) -> Built:
    weight, groups = a["weight"], a["groups"]
    transposed, axes = "transpose" in name or a.get("transposed", False), weight.dim() - 2
    keys = ["stride", "padding", "dilation", *["output_padding"] * transposed]
    options = {k: a[k] if isinstance(a[k], str) else tuple(a[k]) * (axes // len(a[k])) for k in keys}
    widths = weight.shape[1] * groups, weight.shape[0]
    inputs, outputs = widths[::-1] if transposed else widths
    layer = _CONVOLUTIONS[transposed][axes - 1](
        inputs, outputs, tuple(weight.shape[2:]), groups=groups, **options
    )
    return layer, {"weight": weight, "bias": a["bias"]}


def _linear(name: str, a: Arguments) -> Built:
    weight = next(a[key] for key in ("weight", "mat2", "other") if key in a)
    bias = a["self"] if name == "addmm" else a.get("bias")
    if weight.dim() != 2 or (a.get("alpha", 1), a.get("beta", 1)) != (1, 1) or not weight.is_floating_point():
        return None
    weight = weight if name == "linear" else weight.t()
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    return nn.Linear(weight.shape[1], weight.shape[0]), {"weight": weight, "bias": bias}


def _embedding(name: str, a: Arguments) -> Built:
    padding = a["padding_idx"] if a["padding_idx"] >= 0 else None
    tokens, width = a["weight"].shape
    layer = nn.Embedding(
        tokens, width, padding, scale_grad_by_freq=a["scale_grad_by_freq"], sparse=a["sparse"]
    )
    return (layer, {"weight": a["weight"]}) if a["weight"].is_floating_point() else None


def _batch_norm(name: str, a: Arguments) -> Built:
    size, tracked = shape(a["input"]), a["running_mean"] is not None
    frozen = a["weight"] is not None and not isinstance(a["weight"], nn.Parameter)
    if len(size) > 5 or frozen or a["training"] == tracked:
        return None
    kind = (nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[len(size) - 2]
    layer = kind(size[1], a["eps"], a["momentum"] or None, a["weight"] is not None, tracked)
    return layer, {key: a[key] for key in ("weight", "bias", "running_mean", "running_var")}


def _norm(name: str, a: Arguments) -> Built:
    if a["weight"] is None:
        return None  # nothing to name or to train, so the operator serves as it is
    if name == "rms_norm":
        return nn.RMSNorm(list(a["normalized_shape"]), a["eps"]), {"weight": a["weight"]}
    tensors = {"weight": a["weight"], "bias": a["bias"]}
    if name == "group_norm":
        return nn.GroupNorm(a["num_groups"], len(a["weight"]), a["eps"]), tensors
    return nn.LayerNorm(list(a["normalized_shape"]), a["eps"]), tensors


def _prelu(name: str, a: Arguments) -> Built:
    return nn.PReLU(a["weight"].numel()), {"weight": a["weight"]}


def _dropout(name: str, a: Arguments) -> Built:
    kinds: dict[Any, Any] = {"dropout": nn.Dropout, "alpha_dropout": nn.AlphaDropout}
    kinds |= {3: nn.Dropout1d, 4: nn.Dropout2d, 5: nn.Dropout3d}
    kind = kinds.get(len(shape(a["input"])) if name == "feature_dropout" else name)
    return (kind(a["p"]), {}) if kind and not a["train"] else None


def _recurrent(name: str, a: Arguments) -> Built:
    if "batch_first" not in a:  # packed sequences
        return None
    weights, gates = a["params"], 4 if name == "lstm" else 3
    hidden, state = len(weights[0]) // gates, weights[1].shape[1]
    options = {key: a[key] for key in ("num_layers", "batch_first", "dropout", "bidirectional")}
    if state != hidden:
        options["proj_size"] = state
    layer = (nn.LSTM if name == "lstm" else nn.GRU)(
        weights[0].shape[1], hidden, bias=a["has_biases"], **options
    )
    return layer, dict(zip(layer._flat_weights_names, weights, strict=True))


_BUILDERS: dict[str, Callable[[str, Arguments], Built]] = {
    **{f"conv{kind}{axes}d": _convolution for kind in ("", "_transpose") for axes in (1, 2, 3)},
    "convolution": _convolution,
    **dict.fromkeys(("linear", "addmm", "matmul", "mm"), _linear),
    "embedding": _embedding,
    "batch_norm": _batch_norm,
    **dict.fromkeys(("layer_norm", "group_norm", "rms_norm"), _norm),
    "prelu": _prelu,
    **dict.fromkeys(("dropout", "alpha_dropout", "feature_dropout"), _dropout),
    **dict.fromkeys(("lstm", "gru"), _recurrent),
}
