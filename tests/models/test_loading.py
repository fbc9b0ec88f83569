"""Models by name, and their weights."""

import argparse
import collections
import pathlib

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn.utils import prune

from netslim import NetslimError, load
from netslim.models import BUILTIN, load_model

CODE = """
from torch import nn
from widths import HIDDEN

class Net(nn.Sequential):
    def __init__(self, classes):
        super().__init__(nn.Linear(4, HIDDEN), nn.BatchNorm1d(HIDDEN), nn.Linear(HIDDEN, classes))

def broken():
    return 1 / 0
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "my_network.py").write_text(CODE)
    (tmp_path / "widths.py").write_text("HIDDEN = 5")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def net(weights=None, classes=3, seed=0):
    return load_model("my_network.py:Net", weights, {"classes": classes}, seed)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("lenet5", 61_706),
        ("lenet5-caffe", 431_080),
        ("fashion-teacher", 80_202),
        ("fashion-student", 38_170),
        ("fashion-small", 261_122),
        ("resnet20", 269_722),
        ("resnet56", 853_018),
    ],
)
def test_built_in_networks_have_their_published_sizes(name, parameters):
    state = torch.get_rng_state()
    model = load_model(name)
    assert torch.equal(torch.get_rng_state(), state)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    record = model.preprocessing
    assert load_model(name, None, {"classes": 7})(
        torch.zeros(2, record["channels"], *record["size"])
    ).shape == (2, 7)


def test_the_retrained_resnet_takes_small_images():
    model = BUILTIN["resnet50-cifar"](pretrained=False).eval()
    torch.testing.assert_close(model(torch.randn(2, 3, 32, 32)).sum(1), torch.ones(2))


def test_code_by_file_or_module(folder):
    assert net()[2].out_features == 3
    assert load("my_network:Net", classes=6)[2].out_features == 6
    assert load("torch.nn:Linear", in_features=2, out_features=9).out_features == 9


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


SETTINGS = {
    "args": argparse.Namespace(out=pathlib.Path("runs")),
    "best": np.float64(0.9),
    "losses": collections.defaultdict(list, train=[np.ones(2)]),
    "optimizer": {"state": {0: {"step": torch.ones(1)}}},
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"state_dict": prefixed(state, "module."), **SETTINGS},
        lambda state: {"model": prefixed(state, "_orig_mod."), "best": torch.tensor(0.9)},
        lambda state: {"anything": state, **SETTINGS},
        lambda state: {"state_dict": prefixed(state, "backbone.") | {"loss.weight": torch.ones(3)}},
        lambda state: {key: value for key, value in state.items() if "tracked" not in key},
    ],
)
def test_checkpoints_as_people_save_them(folder, wrap, zipped):
    state = net(seed=5).state_dict()
    torch.save(wrap(state), "w.pt", _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(net("w.pt").state_dict(), state)


def test_safetensors_and_masked_weights(folder):
    model = net(seed=5)
    prune.l1_unstructured(model[0], "weight", 0.5)
    safetensors.torch.save_file(prefixed(model.state_dict(), "module."), "w.safetensors")
    assert torch.equal(net("w.safetensors")[0].weight, model[0].weight)


class Trap:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: net(classes=9).state_dict(), r"2\.weight is \(9, 5\) in the file and \(3, 5\)"),
        (lambda state: {key: state[key] for key in list(state)[1:]}, "lacks 0.weight"),
        (lambda state: state | {"3.bias": torch.ones(1)}, "no place for 3.bias"),
        (lambda state: state | {"0.bias": torch.full((5,), torch.nan)}, "0.bias .* NaN"),
        (lambda state: {"student": state, "teacher": state}, "several sets"),
        (lambda state: prefixed(state, "student.") | prefixed(state, "teacher."), "several sets"),
        (lambda state: {"epoch": 3}, "holds no weights"),
        (lambda state: torch.nn.Linear(1, 1), "pickled torch.nn.modules.linear.Linear"),
        (lambda state: {"state_dict": state, "extra": Trap()}, "could run code"),
    ],
)
def test_weights_that_do_not_fit(folder, change, message):
    torch.save(change(net().state_dict()), "w.pt")
    with pytest.raises(NetslimError, match=message):
        net("w.pt")
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
def test_cut_off_weights(folder, name):
    (torch.save if name == "w.pt" else safetensors.torch.save_file)(net().state_dict(), name)
    whole = (folder / name).read_bytes()
    for length in range(0, len(whole), len(whole) // 9):
        (folder / name).write_bytes(whole[:length])
        with pytest.raises(NetslimError, match=f"Cannot read {name}"):
            net(name)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("resnet65", "Did you mean resnet56"),
        ("someone/model", "Did you mean hf:someone/model"),
        ("none.py:Net", "no file none.py"),
        ("no_such_package:Net", "No module named"),
        ("my_network.py", "my_network.py:Class"),
        ("my_network.py:net", "Did you mean Net"),
        ("my_network.py:Net", "missing a required argument: 'classes'"),
        ("my_network.py:broken", r"ZeroDivisionError at my_network\.py:10"),
        ("my_network.py:HIDDEN", "Name a class or function"),
        ("w.pth", "--weights"),
    ],
)
def test_bad_names(folder, spec, message):
    (folder / "w.pth").touch()
    with pytest.raises(NetslimError, match=message):
        load_model(spec)


def test_the_users_word_on_preprocessing(tmp_path):
    (tmp_path / "names.txt").write_text("cat\r\ndog\r\n", "utf-8-sig")
    model = torch.nn.Linear(1, 2)
    model.preprocessing = {"std": [2.0], "divisor": 1}
    loaded = load(model, size=8, mean=torch.tensor([0.5]), class_names=tmp_path / "names.txt")
    expected = {"std": [2.0], "size": [8, 8], "resize": "crop", "mean": [0.5], "classes": ["cat", "dog"]}
    assert loaded.preprocessing == expected and model.preprocessing == {"std": [2.0], "divisor": 1}
    assert load(model, mean=(124, 116, 104), std=58).preprocessing["divisor"] == 1
    for options in ({"std": 0}, {"size": -1}, {"mean": [0.1, 0.2]}, {"class_names": "none.txt"}):
        with pytest.raises(NetslimError):
            load(model, **options)
