"""Writes the samples in formats/ that are missing. A sample of a released format is never written again.

Each holds the same network, Linear(2, 2) with weights [[1, 2], [3, 4]] and biases [0.5, -20], then ReLU.
The folder compress/ holds a finished run of `wide_job`, with its finalists.
"""

import os
from pathlib import Path

import torch
from torch import nn

import netslim
from netslim.events import EventSSM
from netslim.models.weights import save_weights

FOLDER = Path(__file__).with_name("formats")


def wide_job(out):
    """Its weights and data are exact in any arithmetic, so that every machine sees the same job."""
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 2))
    for parameter in model.parameters():
        parameter.data = (torch.arange(parameter.numel()) ** 2 % 17 - 8).view_as(parameter) / 8
    inputs = (torch.arange(32 * 600) ** 2 % 251 - 125).view(600, 32) / 64
    options = {"max_drop": 10, "objective": "size", "ignore": [nn.Linear], "device": "cpu"}
    return netslim.compress(model, inputs, out=out, **options)


def main():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    model.load_state_dict({"0.weight": torch.tensor([[1.0, 2], [3, 4]]), "0.bias": torch.tensor([0.5, -20])})
    model.preprocessing = {"classes": ["a", "b"]}
    data = torch.eye(2), torch.arange(2)
    writers = {
        **dict.fromkeys(
            ("model.pt2", "model.onnx", "model.xml", "model.tflite"),
            lambda path: netslim.export(model, torch.ones(1, 2), path),
        ),
        "weights.safetensors": lambda path: save_weights(model, path),
        "events.safetensors": EventSSM(
            classes=2, channels=3, width=2, states=2, block=2, stages=1, layers=1
        ).save,
        "checkpoint.pt": lambda path: netslim.train(model, data, epochs=1, lr=1e-9, checkpoint=path),
        "compress": wide_job,
    }
    for name, write in writers.items():
        if not (FOLDER / name).exists():
            write(Path(os.path.relpath(FOLDER / name)))  # a run's record names its files
    for written_anew in ("model.html", "model.finalists/rank.py"):
        (FOLDER / "compress" / written_anew).unlink(missing_ok=True)


if __name__ == "__main__":
    main()
