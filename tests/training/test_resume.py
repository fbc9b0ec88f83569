import copy
import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn.utils import prune
from torch.utils import data

from netslim.errors import NetslimError
from netslim.training import Callback, checkpoint, distill, evaluate, train


class Halt(Callback):
    """Prunes as it goes, with a count of its own, and calls `act` at one step."""

    def __init__(self, step=None, act=None):
        self.step, self.act, self.count = step, act, 0

    def start(self, model):
        if not prune.is_pruned(model):
            prune.identity(model.fc, "weight")

    def after_step(self, model, fraction):
        self.count += 1
        model.fc.weight_mask[0, self.count] = 0
        if self.count == self.step:
            self.act()

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def interrupt():
    raise KeyboardInterrupt


class Noisy(data.Dataset):
    def __init__(self, pair):
        self.inputs, self.labels = pair

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index] + torch.rand(()) + random.random() - np.random.rand(), self.labels[index]


@pytest.mark.parametrize("step", [3, 5, 11])
@pytest.mark.parametrize("form", ["arrays", "noisy", "workers", "distill"])
def test_a_broken_run_ends_as_an_unbroken_one(
    convnet, narrow_convnet, images, same_weights, tmp_path, form, step
):
    def run(model, halt, **options):
        options |= {"epochs": 3, "validation": images, "callbacks": [halt], "batch_size": 25, "accumulate": 2}
        if form == "distill":
            return distill(model, narrow_convnet, images, features=True, **options)
        if form == "arrays":
            return train(model, images, augment="crop mixup", optimizer="sgd", **options)
        return train(model, data.DataLoader(Noisy(images), num_workers=int(form == "workers")), **options)

    whole, broken, other = copy.deepcopy(convnet), copy.deepcopy(convnet), type(convnet)()
    expected = run(whole, Halt())
    saving = {"checkpoint": tmp_path / "run.pt", "checkpoint_seconds": 1e-9}
    assert run(broken, Halt(step, interrupt), **saving).interrupted
    history = run(other, Halt(), **saving)
    assert same_weights(other, whole) and history.steps == 12
    assert [(e.train, e.validation) for e in history.epochs] == [
        (e.train, e.validation) for e in expected.epochs
    ]


def killed_while_writing(folder):
    """Runs in a process of its own, which dies half way through a checkpoint."""
    from conftest import ConvNet

    def die(state, file):
        file.write(b"PK half a file")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    torch.set_num_threads(1)
    model, (state, images) = ConvNet(), torch.load(f"{folder}/start.pt")
    model.load_state_dict(state)
    halt = Halt(6, lambda: setattr(torch, "save", die))
    train(model, images, callbacks=[halt], checkpoint=f"{folder}/run.pt", device="cpu")


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_kill_in_the_middle_of_a_write_loses_nothing(convnet, images, same_weights, tmp_path):
    torch.save((convnet.state_dict(), images), tmp_path / "start.pt")
    assert subprocess.run([sys.executable, __file__, tmp_path]).returncode == -signal.SIGKILL
    options = {"checkpoint": tmp_path / "run.pt", "device": "cpu"}
    whole, again, resumed = copy.deepcopy(convnet), type(convnet)(), Halt(2, interrupt)
    train(whole, images, callbacks=[Halt()], device="cpu")
    assert not train(convnet, images, callbacks=[resumed], **options).interrupted
    train(again, images, callbacks=[Halt(12, interrupt)], **options, on_interrupt="raise")
    assert same_weights(convnet, whole) and same_weights(again, whole)


def test_ctrl_c_keeps_the_best_epoch(convnet, images):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored

    def wreck():
        convnet.fc.bias.data[0] = 100
        signal.raise_signal(signal.SIGINT)

    history = train(convnet, images, 9, images, callbacks=[Halt(14, wreck)])
    assert history.interrupted and len(history.epochs) == 3
    assert evaluate(convnet, images).top1 == history.best.top1 > 50
    with pytest.raises(KeyboardInterrupt):
        train(convnet, images, callbacks=[Halt(1, interrupt)], on_interrupt="raise")


def test_other_files_are_refused_and_left_alone(mlp, points, tmp_path):
    path = tmp_path / "run.pt"
    train(mlp, points, 2, checkpoint=path)
    good, state = path.read_bytes(), torch.load(path)

    def refused(message, labels=points[1], epochs=2):
        content = path.read_bytes()
        with pytest.raises(NetslimError, match=message):
            train(mlp, (points[0], labels), epochs, checkpoint=path)
        assert path.read_bytes() == content

    refused("epochs was 2, not 3", epochs=3)
    refused("labels", labels=points[1].flip(0))
    with checkpoint.claimed(path):
        refused("Another run")
    path.write_bytes(good[: len(good) // 2])
    refused("Cannot read")
    for content, message in (
        (state | {"version": 2}, "newer netslim"),
        (mlp.state_dict(), "not a netslim"),
        (state | {"model": mlp}, "Cannot read"),
        (state | {"optimizer": {}}, "Cannot resume"),
    ):
        torch.save(content, path)
        refused(message)
    with pytest.raises(NetslimError, match="Cannot write"):
        train(mlp, points, checkpoint=path / "inside.pt")


if __name__ == "__main__":
    killed_while_writing(sys.argv[1])
