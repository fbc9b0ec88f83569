"""What is written beside a file: its record, its tokenizer and its C array."""

import dataclasses
import json
import re
import shutil
from pathlib import Path
from typing import Any

from netslim.data import tokenizer
from netslim.display import size_text
from netslim.errors import brief
from netslim.files import PathLike, atomic
from netslim.runtimes.int8 import Quantized
from netslim.runtimes.runner import FORMAT, Port, Runner
from netslim.runtimes.targets import file_checksum, open_file, record_path


def write(draft: Path, preprocessing: Any, int8: Quantized | None, c_array: bool) -> str:
    """Write the companions of `draft`, a checked file about to take its name. Returns a line about it."""
    runner = None if draft.suffix.lower() == ".pt2" else open_file(draft)
    record: dict[str, Any] = {"format": FORMAT, "bytes": draft.stat().st_size}
    if runner:
        record |= {
            "bytes": runner.size,
            "crc32": file_checksum(draft),
            "inputs": list(map(_described, runner.inputs)),
            "outputs": list(map(_described, runner.outputs)),
            "conditions": runner.notes.get("conditions", []),
            "peak_ram": runner.peak_ram,
        }
        if c_array:
            draft.with_suffix(".h").write_text(_c_header(runner))
    record["int8"] = int8 and dataclasses.asdict(int8)
    record["preprocessing"] = _for_file(draft, runner, preprocessing or {})
    record_path(draft).write_text(json.dumps(record, indent=2))
    facts = [size_text(record["bytes"]), f"int8, {int8.agreement}" if int8 else "float, equal to PyTorch"]
    if runner:
        facts.append(f"takes {', '.join(map(str, runner.inputs))}")
    if int8 and int8.kept_float:
        facts.append(f"in float: {', '.join(int8.kept_float)}")
    if record.get("peak_ram"):
        facts.append(f"{size_text(record['peak_ram'])} of RAM")
    return "; ".join(facts)


def copy_export(source: PathLike, destination: PathLike) -> Path:
    """Copy an exported file with its weights, record and tokenizer."""
    runner, destination = open_file(source), Path(destination)
    with atomic(destination) as draft:
        shutil.copyfile(runner.path, draft)
        for file in runner.files[1:]:
            shutil.copyfile(file, draft.with_suffix(file.suffix))
        if record_path(runner.path).is_file():
            record = json.loads(record_path(runner.path).read_text())
            record["preprocessing"] = _for_file(draft, runner, runner.preprocessing)
            record_path(draft).write_text(json.dumps(record, indent=2))
    return destination


def _described(port: Port) -> dict[str, Any]:
    integers = {"scale": port.scale, "zero_point": port.zero_point} if port.scale else {}
    return {"name": port.name, "shape": port.shape, "dtype": port.dtype.name} | integers


def _for_file(draft: Path, runner: Runner | None, preprocessing: dict[str, Any]) -> dict[str, Any]:
    """The preprocessing in the file's own layout. A tokenizer is saved in a folder beside `draft`."""
    if runner and "layout" in preprocessing and runner.notes.get("channels_last"):
        preprocessing = preprocessing | {"layout": "NHWC"}
    if "tokenizer" not in preprocessing:
        return preprocessing
    folder = draft.with_name(f"{draft.name}.tokenizer")
    loaded = tokenizer(preprocessing["tokenizer"])
    try:
        loaded.save_pretrained(folder)
    except Exception as error:  # its native writer has no error class of its own
        raise OSError(brief(error)) from error
    return preprocessing | {"tokenizer": folder.name}


def _c_header(runner: Runner) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", runner.path.name, flags=re.ASCII)
    content = runner.path.read_bytes()
    rows = (", ".join(f"{byte:#04x}" for byte in content[i : i + 16]) for i in range(0, len(content), 16))
    ports = [
        f"// {port}: {port.dtype}"
        + bool(port.scale) * f", real = (value - {port.zero_point}) * {port.scale:.9g}"
        for port in runner.inputs + runner.outputs
    ]
    return "\n".join(
        [
            *ports,
            f"// TFLite Micro needs an arena of about {runner.peak_ram} bytes.",
            "#pragma once",
            "#include <stdalign.h>",
            "",
            f"alignas(16) static const unsigned char {name}[] = {{",
            *(f"  {row}," for row in rows),
            "};",
            f"static const unsigned int {name}_len = {len(content)};",
            "",
        ]
    )
