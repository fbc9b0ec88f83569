"""Running an image model at a lower resolution, with the resize inside it. This changes the function."""

import copy

import torch
from torch import fx, nn

from netslim.graph.network import Network
from netslim.graph.nodes import operator_name
from netslim.graph.sizes import shape

_LEAST_SIDE = 16


def lower_resolutions(network: Network) -> list[tuple[int, int]]:
    """The next two sizes below the one that the first convolution sees, in steps that strides divide."""
    if (image := _image(network)) is None:
        return []
    height, width = shape(image)[2:]
    step = 2 ** (max(min(height, width) // 7, 1).bit_length() - 1)
    sides = ((min(height, width) - 1) // step * step - more * step for more in (0, 1))
    shares = [side / min(height, width) for side in sides if side >= _LEAST_SIDE]
    return [(round(height * share / step) * step, round(width * share / step) * step) for share in shares]


def at_resolution(network: Network, size: tuple[int, int]) -> Network:
    """A copy that only runs: its sizes are unknown until it is captured. It fails if they were fixed."""
    network = copy.deepcopy(network)
    image = _image(network)
    assert image is not None
    with network.graph.inserting_after(image):
        resized = network.graph.call_function(torch.ops.aten.upsample_bilinear2d.vec)
    image.replace_all_uses_with(resized)
    again = operator_name(image) == "upsample_bilinear2d"  # one resize is enough
    resized.args = image.args[0] if again else image, list(size), False, None
    if again:
        network.graph.erase_node(image)
    for node in network.graph.nodes:
        node.meta = {key: value for key, value in node.meta.items() if key != "spec"}
    network.recompile()
    return network


def _image(network: Network) -> fx.Node | None:
    """What the first convolution reads, if that is a picture."""
    for node in network.graph.nodes:
        if node.op == "call_module" and isinstance(layer := network.part(node), nn.Conv2d):
            return node.all_input_nodes[0] if layer.in_channels <= 4 and len(shape(node)) == 4 else None
    return None
