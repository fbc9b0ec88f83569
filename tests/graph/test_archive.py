import io
import json
import subprocess
import sys
import zipfile

import pytest
import torch
from torch import nn

from netslim import NetslimError, graph


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.norm, self.drop = (
            nn.Linear(4, 4),
            nn.Linear(4, 4),
            nn.BatchNorm1d(4),
            nn.Dropout(0.3),
        )
        self.b.weight = self.a.weight
        self.preprocessing = {"classes": list("wxyz")}

    def forward(self, features):
        y = self.b(self.drop(self.norm(self.a(features))))
        return {"logits": y * 2 if features.shape[0] > 10 else y}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = Model().eval()
    return model, graph.save(model, torch.full((1, 4), 1.2345), tmp_path_factory.mktemp("pt2") / "m.pt2")


def edited(path, target, member, change):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(member) else old.read(name))
    return target


def test_a_file_comes_back_whole(saved):
    model, loaded, x = saved[0], graph.load(saved[1]), torch.randn(5, 4)
    torch.testing.assert_close(loaded(features=x), model(x))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    assert loaded.b.weight is loaded.a.weight and loaded.drop.p == 0.3
    assert loaded.preprocessing == model.preprocessing
    with pytest.raises(NetslimError, match=r"features.shape\[0\] <= 10"):
        loaded(torch.randn(11, 4))


def test_plain_torch_runs_the_file_without_the_source(saved):
    code = "import sys, torch; m = torch.export.load(sys.argv[1]).module(); "
    code += "print(m(torch.ones(1, 4))['logits'].tolist())"
    printed = subprocess.check_output([sys.executable, "-c", code, saved[1]], text=True)
    torch.testing.assert_close(torch.tensor(json.loads(printed)), saved[0](torch.ones(1, 4))["logits"])


def test_a_file_holds_neither_the_sample_nor_source_paths(saved):
    assert not torch.export.load(saved[1]).example_inputs[0][0].any()
    assert b"test_archive.py" not in saved[1].read_bytes()


def test_torch_s_own_files_load_with_their_limits(tmp_path):
    model, batch = nn.Sequential(nn.Linear(4, 3)), torch.export.Dim("batch", max=6)
    torch.export.save(
        torch.export.export(model, (torch.ones(2, 4),), dynamic_shapes=({0: batch},)), tmp_path / "m.pt2"
    )
    loaded, x = graph.load(tmp_path / "m.pt2"), torch.randn(6, 4)
    torch.testing.assert_close(loaded(x), model(x))
    with pytest.raises(NetslimError, match="<= 6"):
        loaded(torch.randn(7, 4))


class Attending(nn.Module):
    """With a batch of one, `torch.export` writes the 1 into each new shape."""

    def __init__(self, mixes):
        super().__init__()
        self.conv, self.token, self.mixes = nn.Conv2d(3, 4, 2), nn.Parameter(torch.randn(1, 1, 4)), mixes

    def forward(self, x):
        x = self.conv(x).view(len(x), 4, -1).mT * self.token.view(1, 4)
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1)
        return x.softmax(0) if self.mixes else x.reshape(2 * len(x), -1).softmax(1).view(len(x), -1)


@pytest.mark.parametrize("size", [1, 2])
def test_a_fixed_batch_is_freed_where_that_is_right(tmp_path, size):
    model, x = Attending(mixes=False), torch.randn(5, 3, 3, 3)
    torch.export.save(torch.export.export(model, (x[:size].clone(),)), tmp_path / "m.pt2")
    torch.testing.assert_close(graph.load(tmp_path / "m.pt2")(x), model(x))
    mixing = graph.from_program(torch.export.export(Attending(mixes=True), (x[:size],)))
    with pytest.raises(NetslimError, match=f"size {size} on axis 0"):
        mixing(x)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def pickled(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("member", "old", "new"),
    [
        ("sample_inputs/model.pt", None, None),
        ("model_weights_config.json", '"use_pickle": false', '"use_pickle": true'),
        ("models/model.json", '"expr_str": "', "\"expr_str\": \"open('MARK', 'w') and "),
        ("models/model.json", "torch.ops.aten.linear.default", "torch.os.system"),
        ("models/model.json", "builtins.dict", "collections.defaultdict"),
        ("models/model.json", '"name": "features"', "\"name\": \"x=open('MARK', 'w')\""),
        ("netslim.json", '"conditions": ["', "\"conditions\": [\"open('MARK', 'w') and "),
    ],
)
def test_files_that_could_run_code_are_refused(saved, tmp_path, member, old, new):
    mark = tmp_path / "mark"

    def change(content):
        if old is None:
            return pickled(Touch(mark))
        assert old.encode() in content
        return content.replace(old.encode(), new.replace("MARK", mark.as_posix()).encode())

    with pytest.raises(NetslimError, match=r"could run code|not plain arithmetic"):
        graph.load(edited(saved[1], tmp_path / "bad.pt2", member, change))(torch.ones(2, 4))
    assert not mark.exists()


def test_missing_cut_off_and_newer_files(saved, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(saved[1].read_bytes()[:-900])
    edited(
        saved[1],
        tmp_path / "new.pt2",
        "netslim.json",
        lambda text: text.replace(b'"format": 1', b'"format": 9'),
    )
    for name, message in (("none", "No such file"), ("cut", "cut off"), ("new", "newer netslim")):
        with pytest.raises(NetslimError, match=message):
            graph.load(tmp_path / f"{name}.pt2")
