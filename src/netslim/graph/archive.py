"""Saving a network as a `.pt2` file, and opening one as a trainable network."""

import dataclasses
import io
import json
import re
import zipfile
from pathlib import Path
from typing import IO, Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from netslim.calls import Inputs, map_tensors, move_to, plain
from netslim.errors import NetslimError, brief
from netslim.files import PathLike, atomic
from netslim.graph.archive_check import refuse_code
from netslim.graph.batching import with_free_batch
from netslim.graph.capture import capture, precision
from netslim.graph.copying import copy_of
from netslim.graph.lift import lift
from netslim.graph.network import SAVED, Network
from netslim.graph.sizes import Spec
from netslim.graph.tracing import conditions, quiet, trace
from netslim.graph.verify import compare, run
from netslim.stored import check_torch_archive, check_version

FORMAT = 1
_RECORD = "netslim.json"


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
    template = plain(pytree.tree_unflatten([torch.empty(0)] * outputs.num_leaves, outputs))
    network.interface = dataclasses.replace(network.interface, outputs=pytree.tree_structure(template))

    def packed(program: ExportedProgram) -> io.BytesIO:
        record = {
            "format": FORMAT,
            "conditions": conditions(program),
            "positional": network.interface.positional,
            "defaults": network.interface.defaults,
            **{name: vars(network)[name] for name in SAVED if name in vars(network)},
        }
        # The file is for sharing, so it holds neither the user's sample nor their source paths.
        program.example_inputs = map_tensors(torch.zeros_like, program.example_inputs)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        # In memory, since torch's writer ends the process if the disk fills up.
        with quiet():
            torch.export.save(program, content := io.BytesIO(), extra_files={_RECORD: json.dumps(record)})
        compare(run(network, example), run(_opened(content, path), example), precision(network))
        return content

    with atomic(path) as draft:
        draft.write_bytes(trace(network, example, True, packed).getbuffer())
    return Path(path)


def load(path: PathLike) -> Network:
    """Open a `.pt2` file, from netslim or from `torch.export.save`. No code in the file runs."""
    if not Path(path).is_file():
        raise NetslimError(f"Cannot read {path}: No such file. Check the path.")
    try:
        check_torch_archive(Path(path))
        with Path(path).open("rb") as file:
            return _opened(file, path)
    except NetslimError:
        raise
    except Exception as error:
        raise NetslimError(
            f"{path} is cut off, damaged or not a .pt2 file: {brief(error)}. Save or copy it again."
        ) from error


def from_program(program: ExportedProgram) -> Network:
    """A program that netslim did not make, as a network with weights of its own."""
    network: Any = copy_of(lift(program, (), {}))
    network.require(*_foreign_conditions(program, network))
    return with_free_batch(network)


def _opened(file: IO[bytes], path: PathLike) -> Network:
    with zipfile.ZipFile(file) as archive:
        names = [name for name in archive.namelist() if name.endswith(f"/extra/{_RECORD}")]
        record = json.loads(archive.read(names[0])) if names else None
    if record is not None:  # first, since a newer file may hold what the next check would call unsafe
        check_version(record["format"], FORMAT, path)
    with quiet():
        file.seek(0)
        refuse_code(file, str(path))
        file.seek(0)
        program = torch.export.load(file)
    if record is None:
        return from_program(program)
    network = lift(program, record["positional"], record["defaults"])
    network.require(*record["conditions"])
    vars(network).update({name: record[name] for name in SAVED if name in record})
    return network


def _foreign_conditions(program: ExportedProgram, network: Network) -> list[str]:
    """Torch's own ranges and guards, in our spelling."""
    specs = {name: leaf for name, leaf in network.interface.leaves if isinstance(leaf, Spec)}

    def size(match: re.Match[str]) -> str:
        return f"({specs[match[1]].sizes[int(match[2])]})" if match[1] in specs else match[0]

    guards = [re.sub(r"L\['(\w+)'\]\.size\(\)\[(\d+)\]", size, guard) for guard in program._guards_code]
    if any("L[" in guard for guard in guards):  # about something else, so only the example is known safe
        return [f"{a} == {b}" for leaf in specs.values() for a, b in zip(leaf.sizes, leaf.shape, strict=True)]
    for symbol, bounds in program.range_constraints.items():
        guards += [f"{symbol} >= {bounds.lower}"] * bool(bounds.lower > 2)
        guards += [f"{symbol} <= {bounds.upper}"] * bool(bounds.upper.is_Integer)
    return guards
