"""OpenVINO: an .xml file with its weights in a .bin."""

import functools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import openvino

from netslim.errors import require
from netslim.files import raise_if_full
from netslim.runtimes import ort
from netslim.runtimes.calibration import Recipe
from netslim.runtimes.flat import Flat
from netslim.runtimes.runner import METADATA_KEY, Arrays, Port, Runner, read_versioned


@functools.cache
def core() -> Any:
    core = openvino.Core()
    core.set_property({"ENABLE_MMAP": False})  # a mapped file that is overwritten takes the process down
    return core


def compiled(model: Any, threads: int | None) -> Any:
    # Left alone, OpenVINO computes in bfloat16 where the processor has it.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    return core().compile_model(model, "CPU", settings | {"INFERENCE_NUM_THREADS": threads})


def _through_onnx(write_onnx: Callable[[Flat, Path], None], flat: Flat, path: Path) -> None:
    """OpenVINO's converter reads ONNX in a fraction of the time that it takes over PyTorch."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        between = Path(folder, "model.onnx")
        try:
            write_onnx(flat, between)
        except Exception as error:
            raise_if_full(error, between)
            raise
        model = openvino.convert_model(between)
        for ports, names in ((model.inputs, flat.inputs), (model.outputs, flat.outputs)):
            for port, name in zip(ports, names, strict=True):
                port.get_tensor().set_names({name})
        model.set_rt_info(json.dumps(flat.notes), METADATA_KEY)
        openvino.save_model(model, path, compress_to_fp16=False)


CONVERTERS = tuple(functools.partial(_through_onnx, converter) for converter in ort.CONVERTERS)


def quantize(source: Path, path: Path, recipe: Recipe) -> None:
    require("nncf", "openvino")
    from netslim.runtimes import ov_int8

    ov_int8.quantize(source, path, recipe)


class File(Runner):
    def __init__(self, path: Path, threads: int | None) -> None:
        super().__init__(path, threads)
        model = core().read_model(path)
        ours = model.has_rt_info(METADATA_KEY)
        self.notes = read_versioned(ours and model.get_rt_info(METADATA_KEY).astype(str), path)
        self.inputs, self.outputs = list(map(_port, model.inputs)), list(map(_port, model.outputs))
        self._request = compiled(model, threads).create_infer_request()

    def run(self, feeds: Arrays) -> Arrays:
        return list(self._request.infer(feeds, share_inputs=True).to_tuple())

    @property
    def files(self) -> list[Path]:
        return [file for file in (self.path, self.path.with_suffix(".bin")) if file.exists()]


def _port(port: Any) -> Port:
    shape = tuple(size.get_length() if size.is_static else None for size in port.get_partial_shape())
    name = min(port.get_names(), default=port.get_node().get_friendly_name())
    return Port(name, shape, port.get_element_type().to_dtype())
