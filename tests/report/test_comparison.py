import zipfile

import pytest
import torch
from torch import nn

import netslim
from netslim import NetslimError
from netslim.report import compare


def test_modules_and_files_share_one_table(tmp_path):
    model, x = nn.Sequential(nn.Linear(20, 100), nn.ReLU(), nn.Linear(100, 5)), torch.randn(200, 20)
    labels = model(x).argmax(1)
    sparse = netslim.prune(model, amount=0.9, pattern="weights")
    path = netslim.export(sparse, x[:2], tmp_path / "sparse.onnx")
    found = compare({"dense": model, "sparse": sparse, "file": path}, (x, labels))
    right = 100 * float((sparse(x).argmax(1) == labels).double().mean())
    assert [each.top1 for each in found.models.values()] == pytest.approx([100, right, right])
    assert (found["dense"].weights, found["sparse"].weights, found["sparse"].macs) == (2500, 250, 2500)
    with zipfile.ZipFile(tmp_path / "m.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(path, "m")
    assert found["file"].zipped_bytes == pytest.approx(archive.getinfo("m").compress_size, abs=10)
    assert "250 (10.0x fewer)" in repr(found) and "ms" not in found.rows()[0]


def test_it_names_what_it_cannot_open():
    with pytest.raises(NetslimError, match="'small' is no module"):
        compare({"small": "small.pt2"}, (torch.randn(4, 2), torch.zeros(4)))
