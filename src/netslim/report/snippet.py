"""A program that runs an exported file in its plain runtime, with the preprocessing that it needs."""

import json
import math
from pathlib import Path
from typing import Any

from netslim.errors import NetslimError
from netslim.files import PathLike
from netslim.report.templating import render
from netslim.runtimes import runtime_of
from netslim.runtimes.runner import read_versioned
from netslim.runtimes.targets import record_path

_PACKAGES = {"onnxruntime": "onnxruntime", "openvino": "openvino", "litert": "ai-edge-litert"}


def snippet(path: PathLike, output: str | int | None = None, classifies: bool | None = None) -> str:
    """Python source that needs no netslim, and runs the file on an image, a sentence or arrays.

    `output` is the name or number of the output to print. It is printed as a class if it `classifies`,
    which by default it does if the file's record names its classes.
    """
    path = Path(path)
    runtime = runtime_of(path).name
    if not record_path(path).is_file():
        raise NetslimError(f"{record_path(path)} is missing. netslim.export writes it beside the file.")
    record = read_versioned(record_path(path).read_bytes(), path)
    inputs, outputs, preparing = record["inputs"], record["outputs"], record["preprocessing"]
    names = [port["name"] for port in outputs]
    main = outputs[output if isinstance(output, int) else _place(names, output or "logits")]
    named = len(main["shape"]) == 2 and main["shape"][1] == len(preparing.get("classes") or ())
    text = "tokenizer" in preparing and "input_ids" in [port["name"] for port in inputs]
    image = len(inputs) == 1 and {"divisor", "size", "layout"} <= preparing.keys()
    kind = "arrays" if "transform" in preparing else "text" if text else "image" if image else "arrays"
    return render(
        "snippet.py.jinja",
        file=path.name,
        runtime=runtime,
        packages=[_PACKAGES[runtime], *{"text": ["transformers"], "image": ["pillow"]}.get(kind, [])],
        kind=kind,
        inputs=inputs,
        outputs=outputs,
        main=main["name"],
        batch=(inputs[0]["shape"] or [None])[0] or 1,
        named=named,
        classifies=len(main["shape"]) == 2 and (named if classifies is None else classifies),
        preparing=preparing,
        hint=json.dumps({key: preparing[key] for key in ("transform", "mean", "std") if key in preparing}),
        **_geometry(preparing) if kind == "image" else {},
    )


def _place(names: list[str], name: str) -> int:
    return names.index(name) if name in names else 0


def _geometry(preparing: dict[str, Any]) -> dict[str, Any]:
    """The size that an image is scaled to cover, before its centre is cut out."""
    cover = [math.floor(side / preparing.get("crop", 1.0) + 1e-6) for side in preparing["size"]]
    return {"cover": cover, "mode": {1: "L", 3: "RGB", 4: "RGBA"}.get(preparing.get("channels", 3), "RGB")}
