"""Rank the files beside this script by their speed on this machine: python rank.py [THREADS]

All of them were confirmed by `netslim compress`. This needs NumPy and their runtime, but not netslim.
"""

import json
import os
import platform
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Call = Callable[[], Any]


def onnx(path: Path, feeds: list[np.ndarray], threads: int) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    named = {port.name: feeds[place] for place, port in enumerate(session.get_inputs())}
    return lambda: session.run(None, named)


def xml(path: Path, feeds: list[np.ndarray], threads: int) -> Call:
    import openvino

    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda: request.infer(feeds)


def tflite(path: Path, feeds: list[np.ndarray], threads: int) -> Call:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()

    def call() -> None:
        for place, port in enumerate(interpreter.get_input_details()):
            interpreter.set_tensor(port["index"], feeds[place])
        interpreter.invoke()

    return call


def milliseconds(calls: list[Call], seconds: float = 3) -> np.ndarray:
    """As (rounds, calls). They take turns, so a busy or hot machine slows them all alike."""
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < 5 or time.perf_counter() < end:
        rounds.append([])
        for call in calls:
            call()  # refills the caches
            began = time.perf_counter()
            call()
            rounds[-1].append(1e3 * (time.perf_counter() - began))
    return np.array(rounds)


def main() -> None:
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
    folder = Path(__file__).parent
    record = json.loads((folder / "finalists.json").read_text())
    if record["format"] > 1:
        sys.exit(f"finalists.json has format version {record['format']}. Use the rank.py that came with it.")
    finalists, threads = record["finalists"], int(sys.argv[1]) if sys.argv[1:] else record["threads"]
    calls = []
    for finalist in finalists:
        path = folder / finalist["file"]
        feeds = [np.ones(port["shape"], port["dtype"]) for port in finalist["inputs"]]
        calls.append({".onnx": onnx, ".xml": xml, ".tflite": tflite}[path.suffix](path, feeds, threads))
    low, median, high = np.percentile(milliseconds(calls), [25, 50, 75], axis=0)
    info = Path("/proc/cpuinfo")
    names = re.findall(r"^(?:model name|Model)\s*: (.+)", info.read_text() if info.exists() else "", re.M)
    print(f"Here: {names[-1] if names else platform.processor() or platform.machine()}, threads {threads}")
    print(f"There: {record['cpu']}, threads {record['threads']}")
    print(f"{'File':18}{'ms here':>10}{'Spread':>8}{'ms there':>10}{'Drop':>7}")
    for place in median.argsort():
        name, drop, there = (finalists[place][key] for key in ("file", "drop", "ms"))
        spread = (high[place] - low[place]) / median[place]
        print(f"{name:18}{median[place]:10.4g}{spread:8.0%}{there:10.4g}{drop:7.2f}")
    print(f"Fastest here: {finalists[median.argmin()]['file']}")


if __name__ == "__main__":
    main()
