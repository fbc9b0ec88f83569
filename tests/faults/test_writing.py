"""Kills, a full disk, read-only places and simultaneous runs: no result is lost, and none is half written."""

import json
import os
import random
import signal
import time

import numpy as np
import onnxruntime
import pytest
import torch

import netslim
from netslim import NetslimError, files

CODE = """
from torch import nn

def net():
    return nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 32), nn.ReLU(), nn.Linear(32, 2))
"""
MODEL = "net.py:net"
TRAIN = f"train {MODEL} --data data.npz --epochs 2"
PRUNE = f"prune {MODEL} --data data.npz --amount 0.25"
DISTILL = f"distill {MODEL} {MODEL} --data inputs.npy --epochs 2"
SWEEP = f"sweep {MODEL} --data data.npz --amounts 0.5 --patterns weights --criterion l1"
EXPORT = f"export {MODEL} --int8 data.npz"
COMPRESS = f"compress {MODEL} --data inputs.npy --minutes 0.01 --device cpu"


@pytest.fixture
def folder(tmp_path):
    inputs = np.random.randn(200, 8).astype("f4")
    np.savez(tmp_path / "data.npz", x=inputs, y=(inputs[:, 0] > 0).astype(int))
    np.save(tmp_path / "inputs.npy", inputs)
    (tmp_path / "net.py").write_text(CODE)
    (tmp_path / "out").mkdir()
    return tmp_path


def results(folder):
    return {path.name: path.read_bytes() for path in (folder / "out").glob("[!.]*") if path.is_file()}


def with_earlier(folder, *names):
    for name in names:
        (folder / "out" / name).write_text("an earlier result")
    return results(folder)


@pytest.mark.parametrize(("events", "count"), [(["open"], 1), (["open"], 6), (["os.rename"], 1)])
def test_a_kill_while_writing_leaves_the_earlier_file(folder, start, finish, events, count):
    earlier = with_earlier(folder, "m.onnx", "m.onnx.json")
    assert finish(start("killed", folder, f"{EXPORT} --out out/m.onnx", events, count)) == -signal.SIGKILL
    assert results(folder) == earlier


def test_a_kill_while_plotting_leaves_the_earlier_plot(folder, start, finish):
    earlier = with_earlier(folder, "m.png")
    assert finish(start("killed", folder, f"{SWEEP} --plot out/m.png", ["os.rename"], 1)) == -signal.SIGKILL
    assert results(folder) == earlier


@pytest.mark.parametrize(
    ("words", "suffix"),
    [(TRAIN, ".pt2"), (DISTILL, ".pt2"), (PRUNE, ".pt2"), (EXPORT, ".onnx"), (COMPRESS, ".onnx")],
)
def test_two_runs_on_one_folder_and_a_kill_at_a_random_moment(folder, start, finish, words, suffix):
    began, runs = time.monotonic(), [start("succeeds", folder, f"{words} --out out") for _ in range(2)]
    assert list(map(finish, runs)) == [0, 0]
    seconds, earlier = (time.monotonic() - began) / 2, results(folder)
    assert sum(name.endswith(suffix) for name in earlier) == 2
    run = start("succeeds", folder, f"{words} --out out")
    run.join(seconds * random.Random(words).uniform(0.4, 1))
    run.kill()
    run.join()
    assert results(folder).items() >= earlier.items()
    readers = {
        ".onnx": onnxruntime.InferenceSession,
        ".pt2": netslim.load,
        ".json": lambda path: json.loads(path.read_text()),
    }
    for path in (folder / "out" / name for name in results(folder)):
        assert readers[path.suffix](path) if path.suffix in readers else "</html>" in path.read_text("utf-8")


def test_a_full_disk_is_named_and_costs_nothing(folder, start, finish):
    names = ["m.onnx", "m.xml", "m.pt2", "m.safetensors"]
    earlier = with_earlier(folder, "m.bin", *names)
    commands = [f"export {MODEL} --example 1,8 --out out/{name}" for name in names[:3]]
    commands += [f"{TRAIN} --out out/m.safetensors", f"{TRAIN} --checkpoint out/run.pt --out out"]
    commands.append(f"{COMPRESS} --out out")
    assert finish(start("with_full_disk", folder, commands, 30_000)) == 0
    assert results(folder) == earlier
    assert not list((folder / "out").glob(".netslim-*"))


def test_read_only_places_are_refused(folder, start, finish):
    earlier = with_earlier(folder, "m.onnx")
    (folder / "out/m.onnx").chmod(0o444)
    (folder / "locked").mkdir(0o555)
    (folder / "out").chmod(0o777)
    folder.chmod(0o755)
    commands = ["export lenet5 --out out/m.onnx", "export lenet5 --out locked/new/m.onnx"]
    commands += [f"{verb} lenet5 --data data.npz --out locked" for verb in ("train", "prune --amount 0.5")]
    commands.append("compress lenet5 --data data.npz --out locked")
    assert finish(start("without_permission", folder, commands)) == 0
    assert results(folder) == earlier


def test_openvino_does_not_write_over_the_users_weights(tmp_path):
    torch.save({}, tmp_path / "model.bin")
    with pytest.raises(NetslimError, match=r"in place of model\.bin"):
        netslim.export(torch.nn.Linear(2, 2), torch.ones(1, 2), tmp_path / "model.xml")


def test_companions_move_together_and_old_drafts_are_cleared(tmp_path):
    for name, age in ((".netslim-old", 10**6), (".netslim-live", 0)):
        (tmp_path / name).mkdir()
        os.utime(tmp_path / name, (time.time() - age,) * 2)

    def write(text, fails):
        with files.atomic(tmp_path / "m") as draft:
            draft.with_name("words").mkdir()
            for file in (draft, draft.parent / "words/list"):
                file.write_text(text)
            if fails:
                raise KeyboardInterrupt

    write("first", fails=False)
    with pytest.raises(KeyboardInterrupt):
        write("second", fails=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".netslim-live", "m", "words"]
    assert (tmp_path / "m").read_text() == (tmp_path / "words/list").read_text() == "first"
