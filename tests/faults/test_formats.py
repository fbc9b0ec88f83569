"""A small file of each format that netslim writes to read back. make_formats.py says what they hold."""

import json
import runpy
import shutil
import sys
import zipfile
from pathlib import Path

import onnx
import pytest
import safetensors.torch
import torch
from torch import nn

import netslim
from netslim import NetslimError
from netslim.search import rank

NAMES = ["model.pt2", "model.onnx", "model.xml", "model.tflite", "weights.safetensors", "checkpoint.pt"]


def opened(path):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    if path.name == "checkpoint.pt":
        netslim.train(
            model, (torch.eye(2), torch.arange(2)), epochs=1, lr=1e-9, checkpoint=path, progress=False
        )
        return model
    return netslim.load(model, path) if path.name == "weights.safetensors" else netslim.load(path)


@pytest.mark.parametrize("name", NAMES)
def test_version_1_still_opens(formats, name):
    model = opened(formats / name)
    torch.testing.assert_close(model(torch.ones(3, 2)), torch.tensor([[3.5, 0]] * 3))
    assert not name.startswith("model") or model.preprocessing == {"classes": ["a", "b"]}


def test_version_1_of_an_event_ssm_still_opens(formats):
    model = opened(formats / "events.safetensors")
    torch.testing.assert_close(
        model.state_dict(), safetensors.torch.load_file(formats / "events.safetensors")
    )
    assert (model.preset.classes, model.preset.channels) == (2, 3)


def test_version_1_of_a_search_still_resumes(formats, capsys):
    out = formats / "compress"
    result = runpy.run_path(str(Path(__file__).with_name("make_formats.py")))["wide_job"](out)
    assert "Resuming from" in capsys.readouterr().err
    assert (
        result.path.name == "model-2.onnx" and result.path.read_bytes() == (out / "model.onnx").read_bytes()
    )


def test_version_1_of_the_finalists_is_still_ranked_and_a_newer_one_refused(formats, capsys, monkeypatch):
    folder = formats / "compress/model.finalists"
    script, listed = shutil.copy(rank.__file__, folder), folder / "finalists.json"
    monkeypatch.setattr(sys, "argv", [script])
    runpy.run_path(script, run_name="__main__")
    assert "Fastest here: 1-int8.onnx" in capsys.readouterr().out
    listed.write_bytes(newer(listed.read_bytes()))
    with pytest.raises(SystemExit, match="format version 2"):
        runpy.run_path(script, run_name="__main__")


def newer(content):
    for old in (b'"format": 1', b'"version": 1', b"format&quot;: 1"):
        content = content.replace(old, old[:-1] + b"2")
        content = content.replace(old.replace(b'"', b'\\"'), old.replace(b'"', b'\\"')[:-1] + b"2")
    return content


@pytest.mark.parametrize("name", [*NAMES, "events.safetensors", "model.onnx.json"])
def test_a_newer_version_is_refused(formats, name):
    path = formats / name
    if name == "checkpoint.pt":
        torch.save(torch.load(path) | {"version": 2}, path)
    elif name == "model.pt2":
        with zipfile.ZipFile(path) as archive:
            members = {member: newer(archive.read(member)) for member in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for member, content in members.items():
                archive.writestr(member, content)
            archive.writestr(member.split("/")[0] + "/from_the_future.bin", "?")
    else:
        path.write_bytes(newer(path.read_bytes()))
        (formats / f"{name}.json").unlink(missing_ok=True)  # the file carries its version alone too
    with pytest.raises(NetslimError, match=rf"{name} has format version 2.*Upgrade netslim"):
        opened(formats / name.removesuffix(".json"))


@pytest.mark.parametrize("name", [*NAMES, "events.safetensors"])
def test_one_wrong_bit_in_a_weight_is_noticed(formats, name):
    path = formats / name.replace(".xml", ".bin")
    content = bytearray(path.read_bytes())
    content[
        -1 if name == "events.safetensors" else content.index(torch.tensor([3.0, 4]).numpy().tobytes())
    ] ^= 1
    path.write_bytes(content)
    with pytest.raises(NetslimError, match="checksum"):
        opened(formats / name)


def test_an_edited_export_opens_once_its_checksum_is_removed(formats):
    model = onnx.load(formats / "model.onnx")
    model.doc_string = "edited"
    onnx.save(model, formats / "model.onnx")
    record = json.loads((formats / "model.onnx.json").read_text())
    del record["crc32"]
    (formats / "model.onnx.json").write_text(json.dumps(record))
    assert opened(formats / "model.onnx").preprocessing == {"classes": ["a", "b"]}
