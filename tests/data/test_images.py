"""Image folders, checked against torchvision."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import datasets, transforms

from netslim import NetslimError
from netslim.data import as_source, check, images


def picture(seed, height=12, width=12):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def write(folder, *names):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture(seed).save(folder / name)
    return folder


def network(outputs=2, **preprocessing):
    model = nn.Sequential(nn.Conv2d(3, outputs, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model.preprocessing = preprocessing
    return model


@pytest.mark.parametrize("threads", [1, 2])
def test_a_mixed_folder_matches_torchvision(tmp_path, monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    for seed, mode in enumerate(["L", "RGB", "RGBA", "P", "LA", "1", "CMYK", "RGB"]):
        folder = tmp_path / ("Zèbre rayé", "ant")[seed % 2]
        folder.mkdir(exist_ok=True)
        suffix = "JPG" if mode == "CMYK" else "PNG"
        picture(seed, 17 + 3 * seed, 37 - 2 * seed).convert(mode).save(folder / f"é {seed}.{suffix}")
    steps = [transforms.Resize(16), transforms.CenterCrop(12), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize([0.5], [0.2])])
    reference = datasets.ImageFolder(tmp_path, transform)
    expected, labels = torch.utils.data.default_collate(list(reference))

    write(tmp_path, ".ipynb_checkpoints/a.png", "__MACOSX/a.png", "cover.png")
    (tmp_path / "notes").mkdir()
    for stray in ("ant/._a.png", "ant/Thumbs.db", ".DS_Store", "notes/todo.txt"):
        (tmp_path / stray).write_text("stray")
    for options in ({}, {"transform": transform}):
        source = as_source(
            tmp_path, model=network(size=[12, 12], crop=0.75, mean=[0.5], std=[0.2]), **options
        )
        torch.testing.assert_close(source.example(8), expected)
        assert torch.equal(source.labels, labels) and source.classes == reference.classes


def test_rotation_and_sixteen_bits(tmp_path):
    upright = picture(0, 8, 12).convert("L")
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    Image.fromarray(np.asarray(upright).astype(np.uint16) * 257).save(tmp_path / "b.png")
    source = as_source(tmp_path)
    torch.testing.assert_close(source.example(2), transforms.ToTensor()(upright).expand(2, 1, 8, 12))
    assert not source.labelled


def test_splits_number_their_classes_alike(tmp_path):
    write(tmp_path, "train/a/0.png", "train/b/0.png", "train/c/0.png", "val/c/0.png")
    assert as_source(tmp_path).labels.tolist() == [0, 1, 2]
    assert as_source(tmp_path, split="validation").labels.tolist() == [2]
    assert as_source(tmp_path / "val").labels.tolist() == [2]


def test_a_class_may_be_called_train(tmp_path):
    assert as_source(write(tmp_path, "bus/0.png", "train/0.png")).classes == ["bus", "train"]


def test_folders_named_by_number_or_by_the_models_ids(tmp_path):
    numbers = write(tmp_path / "numbers", "10/0.png", "2/0.png")
    assert as_source(numbers, model=network(12)).labels.tolist() == [10, 2]
    assert as_source(numbers, model=network(2)).labels.tolist() == [1, 0]
    model = network(3, classes=["x", "y", "z"], class_ids=["n3", "n2", "n1"])
    assert as_source(write(tmp_path / "ids", "n1/0.png", "n2/0.png"), model=model).labels.tolist() == [2, 1]


def test_files_are_decoded_only_when_their_batch_is_read(tmp_path, monkeypatch):
    source = as_source(write(tmp_path, *(f"a/{place}.png" for place in range(40))))
    opened, original = [], Image.open
    monkeypatch.setattr(images.Image, "open", lambda path, **k: opened.append(path) or original(path, **k))
    next(source.batches(4))
    assert len(opened) == 4


def test_faults_name_the_file(tmp_path):
    write(tmp_path, *(f"{name}/{place}.png" for name in "ab" for place in range(10)))
    model, last = network(), tmp_path / "b/9.png"
    picture(0, 9, 9).save(last)
    with pytest.raises(NetslimError, match=r"9\.png is \(9, 9\).*--size"):
        check(model, as_source(tmp_path, model=model))
    for content in (last.read_bytes()[:90], b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", b""):
        last.write_bytes(content)
        with pytest.raises(NetslimError, match=r"Cannot read .*9\.png"):
            check(model, as_source(tmp_path, model=model))
