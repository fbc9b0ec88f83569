"""Array files, and named data sets from a server on this machine."""

import functools
import gzip
import hashlib
import http.server
import io
import struct
import tarfile
import threading
import zipfile

import numpy as np
import pytest
import torch

from netslim import NetslimError, stored
from netslim.data import as_source, downloads

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 9, 9), dtype=np.uint8)
LABELS = np.array([0, 1, 2, 0, 1, 2], dtype=np.uint8)


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, pack=gzip.compress, suffix=".gz"):
    folder.mkdir(parents=True, exist_ok=True)
    for part, count in (("train", 6), ("t10k", 2)):
        (folder / f"{part}-images-idx3-ubyte{suffix}").write_bytes(pack(idx(PIXELS[:count])))
        (folder / f"{part}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(LABELS[:count])))
    return folder


def assert_reads(place, count=6, **options):
    source = as_source(place, **options)
    inputs, labels = source.head(99)
    torch.testing.assert_close(inputs, torch.tensor(PIXELS[:count, None]) / 255)
    assert labels.tolist() == LABELS[:count].tolist()
    return source


@pytest.mark.parametrize(
    "keys", ["x y", "X Y", "images labels", "data target", "arr_0 arr_1", "pixels label"]
)
def test_usual_npz_keys(tmp_path, keys):
    np.savez(tmp_path / "a.npz", **dict(zip(keys.split(), (PIXELS, LABELS), strict=True)))
    assert_reads(tmp_path / "a.npz")


@pytest.mark.parametrize(
    "keys", ["x_train y_train x_test y_test", "train_images train_labels val_images val_labels"]
)
def test_splits_inside_an_npz(tmp_path, keys):
    arrays = dict(zip(keys.split(), (PIXELS, LABELS, PIXELS[:2], LABELS[:2]), strict=True))
    np.savez(tmp_path / "a.npz", **arrays, classes=["a", "b", "c"])
    assert assert_reads(tmp_path / "a.npz").classes == ["a", "b", "c"]
    assert_reads(tmp_path / "a.npz", 2, split="test")
    assert_reads(f"{tmp_path / 'a.npz'}:validation", 2)


def test_names_are_numbered_alike_in_every_split(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=PIXELS[:3], y_train=["a", "b", "c"], x_test=PIXELS[:1], y_test=["c"])
    assert as_source(tmp_path / "a.npz", split="test").labels.tolist() == [2]


def test_keyword_arrays_and_inputs_alone(tmp_path):
    np.savez(tmp_path / "a.npz", input_ids=PIXELS[:, 0], attention_mask=PIXELS[:, 1], labels=LABELS)
    assert list(as_source(tmp_path / "a.npz").example()) == ["input_ids", "attention_mask"]
    np.save(tmp_path / "b.npy", PIXELS)
    assert not as_source(tmp_path / "b.npy").labelled


def test_idx_files_zipped_plain_or_where_torchvision_keeps_them(tmp_path):
    assert_reads(write_idx(tmp_path / "a") / "t10k-images-idx3-ubyte.gz", 2)
    assert_reads(write_idx(tmp_path / "b", bytes, ""), 2, split="test")
    assert_reads(write_idx(tmp_path / "c", bytes))
    write_idx(write_idx(tmp_path / "d/MNIST/raw"), bytes, "")
    assert_reads(tmp_path / "d")


def test_cifar_batches_in_a_folder_or_their_archive(tmp_path):
    rows = np.random.default_rng(0).integers(0, 10, (5, 3073), dtype=np.uint8)
    folder = tmp_path / "set" / "cifar-10-batches-bin"
    folder.mkdir(parents=True)
    for name, part in (("data_batch_2", rows[2:4]), ("data_batch_1", rows[:2]), ("test_batch", rows[4:])):
        (folder / f"{name}.bin").write_bytes(part.tobytes())
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    for place in (folder, folder.parent, tmp_path / "cifar.tar.gz"):
        inputs, labels = as_source(place).head(9)
        assert labels.tolist() == rows[:4, 0].tolist()
        assert round(float(inputs[1, 2, 0, 5]) * 255) == rows[1, 1 + 2048 + 5]
        assert len(as_source(place, split="test")) == 1


def test_pickles_are_refused_unopened(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    np.savez(tmp_path / "a.npz", x=np.array([Trap()]), y=[0])
    with pytest.raises(NetslimError, match="could run code"):
        as_source(tmp_path / "a.npz")
    assert not (tmp_path / "ran").exists()


def test_claimed_sizes_are_limited(tmp_path, monkeypatch):
    (tmp_path / "images-idx3-ubyte").write_bytes(struct.pack(">HBB3I", 0, 8, 3, 2**31, 28, 28))
    with pytest.raises(NetslimError, match="over the limit"):
        as_source(tmp_path / "images-idx3-ubyte")
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "u1", "fortran_order": False, "shape": (2**60,)})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(NetslimError, match="Cannot read"):
        as_source(tmp_path / "a.npz")
    monkeypatch.setattr(stored, "MAX_BYTES", 50)
    with pytest.raises(NetslimError, match="over the limit"):
        as_source(tmp_path / "a.npz")


@pytest.mark.parametrize(
    "name", ["a.npz", "a.npy", "images-idx3-ubyte", "images-idx3-ubyte.gz", "test_batch.bin"]
)
def test_cut_off_files_are_errors_and_damaged_ones_never_crash(tmp_path, name):
    np.savez_compressed(tmp_path / "a.npz", x=PIXELS, y=LABELS)
    np.save(tmp_path / "a.npy", PIXELS)
    (tmp_path / "images-idx3-ubyte").write_bytes(idx(PIXELS))
    (tmp_path / "images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(PIXELS)))
    (tmp_path / "test_batch.bin").write_bytes(bytes(3073))
    path, draw = tmp_path / name, np.random.default_rng(0)
    whole = path.read_bytes()
    for _ in range(25):
        path.write_bytes(whole[: draw.integers(len(whole))])
        with pytest.raises(NetslimError, match=name):
            as_source(path)
        damaged = bytearray(whole)
        damaged[draw.integers(min(len(whole), 130))] = draw.integers(256)
        path.write_bytes(damaged)
        try:
            assert len(as_source(path))
        except NetslimError as error:
            assert "\n" not in str(error)


def test_missing_and_unknown_files(tmp_path):
    (tmp_path / "notes.docx").touch()
    for place, message in (("none.npz", "no data at"), ("notes.docx", "not a kind"), (".", "no samples")):
        with pytest.raises(NetslimError, match=message):
            as_source(tmp_path / place)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The folder that a server publishes as `mnist`."""
    folder = write_idx(tmp_path / "site")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        files = {file.name: hashlib.md5(file.read_bytes()).hexdigest() for file in sorted(folder.iterdir())}
        address = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setitem(
            downloads.PUBLISHED, "mnist", downloads.Published(address, files, ["a", "b", "c"])
        )
        monkeypatch.setenv("NETSLIM_DATA", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield folder
        server.shutdown()


def test_a_name_downloads_once(served):
    assert assert_reads("mnist").classes == ["a", "b", "c"]
    for file in served.iterdir():
        file.unlink()
    assert_reads("mnist:test", 2)


def test_a_bad_download_leaves_nothing_and_can_be_retried(served, tmp_path):
    file = served / "train-images-idx3-ubyte.gz"
    whole = file.read_bytes()
    file.write_bytes(whole[:-9])
    with pytest.raises(NetslimError, match="checksum"):
        as_source("mnist")
    file.unlink()
    with pytest.raises(NetslimError, match=r"404.*put the file in"):
        as_source("mnist")
    assert all(kept.name.startswith("t10k") for kept in (tmp_path / "cache/mnist").iterdir())
    file.write_bytes(whole)
    assert_reads("mnist")


def test_a_name_uses_the_users_own_copy(served, tmp_path):
    (tmp_path / "cache/mnist").mkdir(parents=True)
    np.savez(tmp_path / "cache/mnist/train.npz", x=PIXELS[:3], y=LABELS[:3])
    assert_reads("mnist", 3)
