"""Data in memory: every usual form gives the inputs and labels that clean data gives."""

import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torchvision import transforms

from netslim import NetslimError, export, load, train
from netslim.data import as_source, check

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 10, 8, 3), dtype=np.uint8)
LABELS = np.arange(12) % 4
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]
CLEAN = torch.tensor((PIXELS / 255 - MEAN) / STD).permute(0, 3, 1, 2).float()


def network(channels=3, outputs=4, **preprocessing):
    model = nn.Sequential(nn.Conv2d(channels, 2, 3), nn.Flatten(), nn.Linear(96, outputs))
    if preprocessing:
        model.preprocessing = preprocessing
    return model


def everything(data, model=None, **options):
    source = as_source(data, model=model, **options)
    return source.take(range(len(source)))


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", ">i4", "i8", "f2", "f4", "f8", "unit"])
def test_pixels_of_any_dtype_and_layout(dtype, axes):
    pixels = (PIXELS / 255 if dtype == "unit" else PIXELS.astype(dtype)).transpose(axes)
    inputs, _ = everything((pixels, LABELS), network(mean=MEAN, std=STD))
    torch.testing.assert_close(inputs, CLEAN)
    assert inputs.stride() == (240, 80, 8, 1)


@pytest.mark.parametrize("shape", [(12, 10, 8), (12, 10, 8, 1), (12, 1, 10, 8)])
@pytest.mark.parametrize("raw", [True, False])
def test_the_channel_axis_may_be_anywhere_or_absent(shape, raw):
    grey = PIXELS[..., 0]
    inputs, _ = everything((grey if raw else grey / 255).reshape(shape), network(1))
    torch.testing.assert_close(inputs, torch.tensor(grey / 255).float()[:, None])
    assert inputs.stride() == (80, 80, 8, 1)  # anything else makes convolutions go channels-last


def test_images_are_flattened_for_a_dense_model_and_kept_channels_last_on_request():
    assert everything(PIXELS[..., 0], nn.Linear(80, 2)).inputs.shape == (12, 80)
    inputs, _ = everything(PIXELS.transpose(0, 3, 1, 2), network(layout="NHWC", divisor=1))
    assert torch.equal(inputs, torch.tensor(PIXELS).float())


def test_normalised_floats_and_token_ids_are_left_alone():
    assert torch.equal(everything(CLEAN, network(mean=MEAN, std=STD)).inputs, CLEAN)
    ids = torch.randint(0, 200, (5, 64))
    assert torch.equal(everything(ids.to(torch.uint8), nn.Embedding(200, 3)).inputs, ids)


def test_a_learning_model_takes_floats_as_they_are_and_forgets_its_own_scale():
    source = as_source(PIXELS.transpose(0, 3, 1, 2) / 255, model=network(mean=MEAN, std=STD), learning=True)
    assert source.example(12).min() >= 0
    assert "mean" not in source.preprocessing


def test_arrays_are_resized_only_on_request():
    large = PIXELS.repeat(2, axis=1).repeat(2, axis=2)
    assert everything(large, network(size=[10, 8], resize="crop")).inputs.shape == (12, 3, 10, 8)
    model = network()
    model.preprocessing = {"size": [10, 8], "channels": 3}
    with pytest.raises(NetslimError, match=r"3 x 20 x 16.*takes images of 3 x 10 x 8"):
        check(model, as_source(large, model=model))


NAMES = np.array(["ant", "bee", "cat", "dog"])[LABELS]


@pytest.mark.parametrize(
    "labels",
    [
        LABELS.tolist(),
        LABELS.astype("u1"),
        LABELS.astype("f8"),
        LABELS[:, None],
        LABELS.astype(str),
        np.eye(4)[LABELS],
        np.eye(4, dtype=bool)[LABELS],
        NAMES,
        NAMES.tolist(),
        NAMES.astype("S")[:, None],
        [name.upper() if place == 0 else name for place, name in enumerate(NAMES)],
    ],
)
def test_labels_of_any_form(labels):
    found = everything((CLEAN, labels), network()).labels
    assert found.dtype == torch.long
    assert found.tolist() == LABELS.tolist()


def test_class_names_follow_the_models_order():
    model = network(classes=["Dog", "cat, true cat", "bee", "ant"])
    assert everything((CLEAN, NAMES), model).labels.tolist() == (3 - LABELS).tolist()
    with pytest.raises(NetslimError, match=r"'ants' \(did you mean 'ant'"):
        as_source((CLEAN, ["ants"] * 12), model=model)


def test_fewer_names_than_outputs_is_ambiguous():
    model = network()
    with pytest.raises(NetslimError, match=r"2 classes.*4 outputs.*class-names"):
        check(model, as_source((CLEAN, ["bee", "dog"] * 6), model=model))


def test_regression_and_soft_targets_stay_floats():
    whole = LABELS.astype("f4")[:, None]
    assert torch.equal(everything((CLEAN, whole), network(outputs=1)).labels, torch.tensor(whole))
    soft = torch.rand(12, 4).softmax(1)
    assert torch.equal(everything((CLEAN, soft), network()).labels, soft)


class Two(nn.Module):
    def forward(self, left, right):
        return left + right


def test_several_inputs():
    left, right, labels = torch.randn(6, 3), torch.randn(6, 3), torch.arange(6) % 3
    for data in (((left, right), labels), (left, right, labels)):
        inputs, found = everything(data, Two())
        assert torch.equal(inputs[1], right) and torch.equal(found, labels)
    assert everything((left, right), Two()).labels is None
    inputs, found = everything({"left": left, "right": right, "idx": labels, "labels": labels}, Two())
    assert list(inputs) == ["left", "right"] and torch.equal(found, labels)
    assert torch.equal(everything({"image": CLEAN, "label": LABELS}, network()).inputs, CLEAN)


def test_an_exported_file_gets_only_the_inputs_that_it_has(tmp_path):
    left, right = torch.randn(6, 3), torch.randn(6, 3)
    runner = load(export(Two(), {"left": left, "right": right}, tmp_path / "m.onnx", progress=False))
    assert list(everything({"left": left, "right": right, "spare": left}, runner).inputs) == ["left", "right"]


@pytest.mark.parametrize(
    "transform",
    [
        transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)]),
        lambda image: (image / 255 - torch.tensor(MEAN)) / torch.tensor(STD),
        lambda batch: transforms.Normalize(MEAN, STD)(batch.permute(0, 3, 1, 2) / 255),
    ],
)
def test_a_transform_replaces_the_models_preprocessing(transform):
    source = as_source(PIXELS, model=network(mean=[9.0], std=[9.0]), transform=transform)
    torch.testing.assert_close(source.example(12), CLEAN)
    assert source.repeatable and "mean" not in source.preprocessing


def test_a_rarely_random_transform_is_noticed_without_moving_the_random_state():
    before = random.getstate(), torch.get_rng_state()
    for draw in (random.random, np.random.rand, lambda: torch.rand(())):
        assert not as_source(CLEAN, transform=lambda x, draw=draw: -x if draw() < 1e-9 else x).repeatable
    assert random.getstate() == before[0] and torch.equal(torch.get_rng_state(), before[1])


@pytest.mark.parametrize("seed", range(5))
def test_views_agree_with_plain_indexing(seed):
    draw = np.random.default_rng(seed)
    count = int(draw.integers(5, 60))
    source = as_source((torch.arange(count).float()[:, None], torch.arange(count)))
    rest, held = source.split(draw.uniform(0.1, 0.9), seed)
    assert sorted(rest.labels.tolist() + held.labels.tolist()) == list(range(count))
    order = draw.permutation(len(rest))
    batches = list(rest.batches(int(draw.integers(1, 9)), torch.tensor(order)))
    assert torch.cat([batch.inputs[:, 0] for batch in batches]).tolist() == rest.labels[order].tolist()
    assert len(set(source.sample(4, seed).labels.tolist())) == 4
    assert source.unlabelled().head(2).labels is None


def test_editing_a_batch_leaves_the_data_alone():
    data = torch.ones(4, 3)
    next(as_source(data).batches(4)).inputs.zero_()
    assert data.all()


def poisoned(value):
    inputs = CLEAN.clone()
    inputs[7, 1, 2, 3] = value
    return inputs


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((poisoned(float("nan")), LABELS), "inputs of sample 7 .* NaN"),
        ((poisoned(-float("inf")), LABELS), "inputs of sample 7 .* infinity"),
        ((CLEAN, np.where(LABELS == 3, np.nan, LABELS)), "labels of sample 3 .* NaN"),
        ((CLEAN[:0], LABELS[:0]), "no samples"),
        ([], "no samples"),
        ((CLEAN, LABELS[:5]), r"different numbers of samples: \[12, 5\]"),
        ((CLEAN, LABELS + 1), "Sample 3 .* label 4.* count from 1"),
        ((CLEAN, LABELS - 1), "label -1"),
        ((CLEAN[:, :2], LABELS), "refuses .* 2 x 10 x 8"),
        (None, "Cannot use this NoneType"),
        (["a sentence", "another"], "no tokenizer"),
    ],
)
def test_bad_data_gets_one_line(data, message):
    model = network()
    with pytest.raises(NetslimError, match=message) as caught:
        check(model, as_source(data, model=model))
    assert "\n" not in str(caught.value)
    assert model.training


def test_a_layer_called_preprocessing_is_left_alone():
    model = nn.Sequential(OrderedDict(preprocessing=nn.Flatten(), head=nn.Linear(240, 4)))
    train(model, (PIXELS, LABELS), epochs=1, progress=False)
    assert isinstance(model.preprocessing, nn.Flatten)
