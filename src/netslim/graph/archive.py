"""Saving a network as a `.pt2` file, and opening one as a trainable network."""

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from netslim.calls import Inputs, map_tensors, move_to
from netslim.errors import NetslimError, brief
from netslim.files import PathLike, atomic
from netslim.graph.archive_check import refuse_code
from netslim.graph.capture import capture, precision
from netslim.graph.copying import copy_of
from netslim.graph.lift import lift
from netslim.graph.network import Network
from netslim.graph.sizes import Spec
from netslim.graph.tracing import conditions, quiet, trace
from netslim.graph.verify import compare, run

FORMAT = 1
_RECORD = "netslim.json"
_ATTRIBUTES = ("preprocessing", "int8_ranges", "masked_weights")


def save(model: nn.Module, example: Inputs, path: PathLike) -> Path:
    """Write a file that `load` and `torch.export.load` open without the model's source.

    It takes its name only after it has been opened again and compared with the model.
    """
    network: Any = (copy_of(model) if isinstance(model, Network) else capture(model, example)).cpu()
    example = move_to(network, example)
    for tensor in (*network.parameters(), *network.buffers()):
        tensor.data = tensor.data.contiguous()
    # The model's own output classes would need their library to load.
    outputs = network.interface.outputs
    plain = _plain(pytree.tree_unflatten([torch.empty(0)] * outputs.num_leaves, outputs))
    network.interface = dataclasses.replace(network.interface, outputs=pytree.tree_structure(plain))

    with atomic(path) as draft:

        def write(program: ExportedProgram) -> None:
            record = {
                "format": FORMAT,
                "conditions": conditions(program),
                "positional": network.interface.positional,
                "defaults": network.interface.defaults,
                **{name: vars(network)[name] for name in _ATTRIBUTES if name in vars(network)},
            }
            # The file is for sharing, so it holds neither the user's sample nor their source paths.
            program.example_inputs = map_tensors(torch.zeros_like, program.example_inputs)
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)
            with quiet(), draft.open("wb") as file:
                torch.export.save(program, file, extra_files={_RECORD: json.dumps(record)})
            compare(run(network, example), run(load(draft), example), precision(network))

        trace(network, example, True, write)
    return Path(path)


def load(path: PathLike) -> Network:
    """Open a `.pt2` file, from netslim or from `torch.export.save`. No code in the file runs."""
    extras = {_RECORD: ""}
    try:
        with quiet(), Path(path).open("rb") as file:
            refuse_code(file, str(path))
            file.seek(0)
            program = torch.export.load(file, extra_files=extras)
        record = json.loads(extras[_RECORD] or "{}")
        if record.get("format", FORMAT) > FORMAT:
            raise NetslimError(
                f"{path} has format {record['format']}, from a newer netslim. Upgrade netslim."
            )
        network = lift(program, record.get("positional", ()), record.get("defaults", {}))
        required = record["conditions"] if record else _foreign_conditions(program, network)
    except NetslimError:
        raise
    except OSError as error:
        raise NetslimError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except Exception as error:
        raise NetslimError(
            f"{path} is cut off, damaged or not a .pt2 file: {brief(error)}. Save or copy it again."
        ) from error
    network.require(*required)
    vars(network).update({name: record[name] for name in _ATTRIBUTES if name in record})
    return network


def _plain(tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: _plain(value) for key, value in tree.items()}
    if dataclasses.is_dataclass(tree):
        return _plain({key: value for key, value in vars(tree).items() if value is not None})
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map(_plain, tree))
    return tree


def _foreign_conditions(program: ExportedProgram, network: Network) -> list[str]:
    """Torch's own ranges and guards, in our spelling."""
    specs = {name: leaf for name, leaf in network.interface.leaves if isinstance(leaf, Spec)}

    def size(match: re.Match[str]) -> str:
        return f"({specs[match[1]].sizes[int(match[2])]})" if match[1] in specs else match[0]

    guards = [re.sub(r"L\['(\w+)'\]\.size\(\)\[(\d+)\]", size, guard) for guard in program._guards_code]
    if any(
        "L[" in guard for guard in guards
    ):  # about something else, so only the example is known to be safe
        return [f"{a} == {b}" for leaf in specs.values() for a, b in zip(leaf.sizes, leaf.shape, strict=True)]
    for symbol, bounds in program.range_constraints.items():
        guards += [f"{symbol} >= {bounds.lower}"] * bool(bounds.lower > 2)
        guards += [f"{symbol} <= {bounds.upper}"] * bool(bounds.upper.is_Integer)
    return guards
