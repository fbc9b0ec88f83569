"""The ways in which people name arrays and lay out folders all give the same samples."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from netslim import NetslimError
from netslim.data import as_source, own_validation

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 8), dtype=np.uint8)
LABELS = np.arange(6) // 2
NAMES = np.array(["a", "b", "c"])[LABELS]
CLEAN = torch.tensor(PIXELS[:, None]) / 255


def assert_clean(data, channels=1, **options):
    model = nn.Sequential(nn.Conv2d(channels, 3, 8), nn.Flatten())
    inputs, labels = as_source(data, model=model, **options).head(99)
    torch.testing.assert_close(inputs, CLEAN.expand(-1, channels, -1, -1))
    assert labels.tolist() == LABELS.tolist()


def write(folder, pattern="{name}/{place}.png", convert=lambda pixels: pixels):
    for place, (pixels, name) in enumerate(zip(PIXELS, NAMES, strict=True)):
        path = folder / pattern.format(name=name, place=place)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(convert(pixels)).save(path)
    return folder


@pytest.mark.parametrize(
    "data",
    [
        (PIXELS.astype("u2") * 257, LABELS),
        (CLEAN.numpy().astype(object), LABELS),
        (PIXELS.reshape(6, 64).astype(int), LABELS),
        (PIXELS[..., None].repeat(3, 3), LABELS),
        [list(PIXELS), LABELS.tolist()],
        {"Image": PIXELS, "Label": LABELS},
        {"image": PIXELS, "fine_label": LABELS},
        {"train": (PIXELS, LABELS), "unsupervised": PIXELS[:2]},
        {"x_train": PIXELS, "y_train": LABELS, "x_test": PIXELS[:2], "y_test": LABELS[:2]},
        ((PIXELS, LABELS), (PIXELS[:2], LABELS[:2])),
    ],
)
def test_forms_in_memory(data):
    assert_clean(data)


def test_grey_pixels_suit_a_colour_model():
    assert_clean((PIXELS, LABELS), channels=3)


def test_images_among_several_inputs_are_scaled_too():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.dense = nn.Conv2d(1, 3, 8), nn.Linear(2, 3)

        def forward(self, counts, image):
            return self.conv(image).flatten(1) + self.dense(counts)

    counts = np.arange(12).reshape(6, 2)
    inputs = as_source(((counts, PIXELS), LABELS), model=Two()).example(6)
    torch.testing.assert_close(inputs, (torch.tensor(counts).float(), CLEAN))


@pytest.mark.parametrize(
    "keys",
    ["Xtrain Ytrain Xtest Ytest", "trainX trainY testX testY", "trainImages trainLabels valImages valLabels"],
)
@pytest.mark.parametrize("packed", [True, False])
def test_splits_under_other_names_in_one_file_or_several(tmp_path, keys, packed):
    arrays = dict(zip(keys.split(), (PIXELS[:2], LABELS[:2], PIXELS, LABELS), strict=True))
    for key, array in arrays.items():
        np.savez(tmp_path / "a.npz", **arrays) if packed else np.save(tmp_path / key, array)
    assert_clean(tmp_path, split="test")
    assert len(as_source(tmp_path)) == 2
    assert (own_validation(tmp_path) is not None) == ("val" in keys) == (own_validation(arrays) is not None)


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": PIXELS, "y": LABELS, "x_test": PIXELS[:2], "y_test": LABELS[:2]},
        {"images": PIXELS, "classes": LABELS},
        {"x": PIXELS, "y": np.array(list("zyx"))[LABELS], "classes": list("zyx")},
    ],
)
def test_roles_in_an_npz(tmp_path, arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    assert_clean(tmp_path / "a.npz")


def test_what_is_ambiguous_names_the_choice(tmp_path):
    np.savez(tmp_path / "a.npz", PIXELS, LABELS, PIXELS, LABELS)
    write(tmp_path / "floats", "{name}/{place}.tif", lambda pixels: pixels / np.float32(255))
    for data, message in (
        (tmp_path / "a.npz", "4 arrays without names"),
        ({"image": PIXELS, "fine_label": LABELS, "coarse_label": LABELS}, "fine_label.*coarse_label"),
        (tmp_path / "floats", "scale is not known"),
    ):
        with pytest.raises(NetslimError, match=message):
            as_source(data)


@pytest.mark.parametrize(
    ("folders", "validates"),
    [
        ([""], False),
        (["data"], False),
        (["train", "test"], False),
        (["Train", "valid"], True),
        (["data/seg_train", "data/seg_val"], True),
    ],
)
def test_folders_among_stray_files(tmp_path, folders, validates):
    for folder in folders:
        write(tmp_path / folder)
    (tmp_path / folders[0] / "a" / "up").symlink_to("..")
    for stray in ("train_log.csv", "metadata.csv", "val_scores.csv", "model.h5", "test_logits.npy"):
        (tmp_path / stray).write_text("epoch,loss\n1,0.5\n")
    assert_clean(tmp_path)
    assert_clean(tmp_path, split="test")
    assert (own_validation(tmp_path) is not None) == validates
    assert own_validation(f"{tmp_path}:train") is None


def test_unlabelled_test_images_do_not_hide_the_validation_split(tmp_path):
    write(write(write(tmp_path, "test/{place}.png"), "val/{name}/{place}.png"), "train/{name}/{place}.png")
    assert_clean(tmp_path, split="test")


def test_deep_grey_files(tmp_path):
    assert_clean(write(tmp_path, "{name}/{place}.pgm", lambda pixels: pixels.astype("u2") * 257))


def test_tables_of_pixels_and_of_file_names_without_extensions(tmp_path):
    header = ",".join(["id", "label", *(f"pixel{place}" for place in range(64))])
    table = np.column_stack([np.arange(6), LABELS, PIXELS.reshape(6, 64)])
    np.savetxt(tmp_path / "pixels.csv", table, "%d", ",", header=header, comments="")
    assert_clean(tmp_path / "pixels.csv")
    write(tmp_path / "set", "train/im{place}.png")
    rows = "".join(f"im{place},{name}\n" for place, name in enumerate(NAMES))
    (tmp_path / "set/train.csv").write_text(f"id,breed\n{rows}")
    assert_clean(tmp_path / "set")


def test_a_record_that_was_edited_wrongly_is_named():
    model = nn.Conv2d(1, 3, 8)
    for key, value in (("size", 8), ("std", [0.0]), ("layout", "CHW"), ("mean", "0.5")):
        model.preprocessing = {key: value}
        with pytest.raises(NetslimError, match=f"preprocessing has {key}="):
            as_source(PIXELS, model=model)
