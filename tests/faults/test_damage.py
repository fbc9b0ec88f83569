"""Cut-off, scrambled and oversized files give a `NetslimError` in one line, and never anything else."""

import contextlib
import io
import json
import random
import struct
import sys
import tarfile
import zipfile
import zlib

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import netslim
from netslim import NetslimError
from netslim.data import as_source

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=np.uint8)
ODD_VALUES = [None, -1, 0, 10**9, 1.5, "", "x", [], [0], {}, True]


def keras_config(shape=(4, 4, 1), factor=2):
    layers = {
        "InputLayer": {"batch_shape": [None, *shape]},
        "UpSampling2D": {"size": [factor, factor]},
        "Conv2D": {"use_bias": False, "kernel_size": [1, 1], "strides": [1, 1], "padding": "same"},
        "MaxPooling2D": {"pool_size": [2, 2], "strides": [2, 2], "padding": "valid"},
        "Flatten": {},
    }
    described = [{"class_name": kind, "config": {"name": kind, **config}} for kind, config in layers.items()]
    return {"class_name": "Sequential", "config": {"layers": described}}


def write_keras(path, config):
    with h5py.File(weights := io.BytesIO(), "w") as file:
        file["layers/conv2d/vars/0"] = np.ones((1, 1, 1, 2), "f4")
    members = {"metadata.json": '{"keras_version": "3"}', "model.weights.h5": weights.getvalue()}
    return write_zip(path, members | {"config.json": json.dumps(config)})


def write_zip(path, members, claimed=None):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
            archive.getinfo(name).file_size = claimed or len(content)
    return path


def write_h5(path, kernel_shape=(1, 1, 1, 2)):
    with h5py.File(path, "w") as file:
        file.attrs.update(keras_version="3", model_config=json.dumps(keras_config()))
        group = file.create_group("model_weights/Conv2D")
        group.attrs["weight_names"] = ["kernel"]
        group.create_dataset("kernel", kernel_shape, "f4", chunks=(1, 1, 1, 2))
    return path


@pytest.fixture
def files(formats):
    """Each readable file, with a function that reads it to the end."""
    state = {"weight": torch.ones(2, 2), "bias": torch.ones(2)}
    torch.save(state, formats / "zipped.pt")
    torch.save(state, formats / "legacy.pt", _use_new_zipfile_serialization=False)
    write_keras(formats / "model.keras", keras_config())
    write_h5(formats / "model.h5")
    for suffix in ("jpg", "png", "bmp", "gif", "webp", "tif", "ppm"):
        Image.fromarray(PIXELS).save(formats / f"image.{suffix}")
    (formats / "test_batch.bin").write_bytes(np.resize(PIXELS, 3073).tobytes())
    with tarfile.open(formats / "cifar.tar.gz", "w:gz") as archive:
        archive.add(formats / "test_batch.bin", "test_batch.bin")

    def read(path):
        if path.suffix == ".pt":
            return netslim.load(nn.Linear(2, 2), path)
        if path.name == "weights.safetensors":
            return netslim.load(nn.Sequential(nn.Linear(2, 2)), path)
        if path.stem in ("image", "cifar.tar"):
            return as_source([path] if path.stem == "image" else path, split="test").head(1)
        return netslim.load(str(path).removesuffix(".json").replace("model.bin", "model.xml"))

    return read


@contextlib.contextmanager
def works_or_is_refused():
    try:
        yield
    except NetslimError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"model.{suffix}"
            for suffix in ("pt2", "onnx", "onnx.json", "xml", "bin", "tflite", "keras", "h5")
        ),
        *(f"image.{suffix}" for suffix in ("jpg", "png", "bmp", "gif", "webp", "tif", "ppm")),
        *("weights.safetensors", "events.safetensors", "zipped.pt", "legacy.pt", "cifar.tar.gz"),
    ],
)
def test_cut_off_files(formats, files, name):
    path = formats / name
    whole = path.read_bytes()
    files(path)
    for share in (0, 0.01, 0.3, 0.6, 0.85):
        path.write_bytes(whole[: int(share * len(whole))])
        with pytest.raises(NetslimError, match=r"^[^\n]*$"):
            files(path)


@pytest.mark.parametrize("suffix", ["onnx", "xml", "tflite"])
def test_cut_off_files_that_have_no_record(formats, suffix):
    path = formats / f"model.{suffix}"
    (formats / f"{path.name}.json").unlink()
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(NetslimError, match="cannot open"):
        netslim.load(path)


@pytest.mark.parametrize(
    "name", ["model.pt2", "model.onnx.json", "zipped.pt", "weights.safetensors", "events.safetensors"]
)
def test_scrambled_bytes(formats, files, name):
    path, draw = formats / name, random.Random(0)
    whole = path.read_bytes()
    for _ in range(20):
        content = bytearray(whole)
        content[draw.randrange(len(whole))] = draw.choice([draw.randrange(256), *b'09-"[x'])
        path.write_bytes(content)
        with works_or_is_refused():
            files(path)


def mutated(tree, draw):
    """A copy of JSON values with one of them removed, or replaced by an odd one."""
    if not isinstance(tree, dict | list) or not tree or draw.random() < 0.08:
        return draw.choice(ODD_VALUES)
    key, tree = draw.choice(list(tree) if isinstance(tree, dict) else range(len(tree))), tree.copy()
    tree[key] = mutated(tree[key], draw)
    if draw.random() < 0.05:
        del tree[key]
    return tree


def test_fuzzed_keras_configurations(tmp_path):
    draw = random.Random(0)
    for _ in range(150):
        with works_or_is_refused():
            netslim.load(write_keras(tmp_path / "m.keras", mutated(keras_config(), draw)))


def test_fuzzed_records(formats):
    path, draw = formats / "model.onnx.json", random.Random(0)
    record = json.loads(path.read_text())
    record = {
        "format": 1,
        "preprocessing": record["preprocessing"] | {"size": [2, 2], "mean": [0.5], "crop": 1},
    }
    for _ in range(60):
        path.write_text(json.dumps(mutated(record, draw)))
        with works_or_is_refused():
            netslim.evaluate(formats / "model.onnx", (torch.eye(2), ["a", "b"]))


@pytest.mark.parametrize("member", ["netslim.json", "model.json", "model_weights_config.json"])
def test_fuzzed_graphs(formats, member):
    path, draw = formats / "model.pt2", random.Random(0)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = next(name for name in members if name.endswith(f"/{member}"))
    for _ in range(15):
        write_zip(path, members | {name: json.dumps(mutated(json.loads(members[name]), draw))})
        with works_or_is_refused():
            netslim.evaluate(path, (torch.eye(2), torch.arange(2)))


@pytest.mark.parametrize("table", ['text,label\n"a, b",x\nc d,y\ne f,x\n', "a;b;label\n1,5;2;0\n3;4e1;1\n"])
def test_fuzzed_tables(tmp_path, table):
    draw = random.Random(0)
    for _ in range(200):
        text = list(table)
        for _ in range(draw.randint(1, 4)):
            text[draw.randrange(len(text))] = draw.choice(["", "1e999", *',;\t"\n\r\0 .-é²9'])
        (tmp_path / "a.csv").write_text("".join(text), "utf-8")
        try:
            assert len(as_source(tmp_path / "a.csv"))
        except NetslimError as error:
            assert "damaged" not in str(error), text  # which would be a fault of the parser's, in disguise


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_claimed_sizes_are_refused_in_little_memory(tmp_path, start, finish):
    huge = 2**33
    models = [write_zip(tmp_path / f"zip.{suffix}", {"a/b": "0"}, huge) for suffix in ("pt", "pt2", "keras")]
    models += [
        write_keras(tmp_path / "input.keras", keras_config(shape=(50_000, 50_000, 1))),
        write_keras(tmp_path / "growing.keras", keras_config(factor=20_000)),
        write_h5(tmp_path / "hollow.h5", (1, 1, 2**16, 2**16)),
        tmp_path / "header.safetensors",
    ]
    models[-1].write_bytes(struct.pack("<Q", huge) + b"{}")
    data = [write_zip(tmp_path / "zip.npz", {"x.npy": "0"}, huge)]
    data += [tmp_path / name for name in ("images-idx3-ubyte", "a.npy", "a.tar.gz", "photos")]
    data[1].write_bytes(struct.pack(">HBB3I", 0, 8, 3, 2**23, 32, 32))
    with data[2].open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "u1", "fortran_order": False, "shape": (huge,)})
    member = tarfile.TarInfo("data_batch_1.bin")
    member.size = huge
    data[3].write_bytes(zlib.compress(member.tobuf(tarfile.GNU_FORMAT), wbits=31))
    data[4].mkdir()
    (data[4] / "a.ppm").write_bytes(b"P6 60000 60000 255 ")
    assert finish(start("refuses_in_little_memory", models, data)) == 0
