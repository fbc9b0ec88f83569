"""A trained model that does not say its pixel scale never gets a wrong one in silence."""

from importlib import resources

import numpy as np
import pytest
import torch
from torch import nn

from netslim import NetslimError
from netslim.data import as_source

with np.load(resources.files("netslim.data") / "samples" / "fashion-mnist.npz") as sample:
    PIXELS, LABELS = torch.tensor(sample["x_train"][:600, None]), torch.tensor(sample["y_train"][:600]).long()
SCALES = {"unit": PIXELS / 255, "bytes": PIXELS.float(), "signed": PIXELS / 127.5 - 1}


def with_batch_norm(inputs):
    model = nn.Sequential(nn.Conv2d(1, 16, 5), nn.BatchNorm2d(16, momentum=1.0))
    model(inputs)
    return model


def nearest_mean(inputs):
    """A classifier that needs no training, with logits of an ordinary size."""
    means = torch.stack([inputs[label == LABELS].mean(0).flatten() for label in range(10)])
    layer = nn.Linear(784, 10)
    layer.weight.data, layer.bias.data = means, -means.square().sum(1) / 2
    for parameter in layer.parameters():
        parameter.data /= 10 * inputs.var()
    return nn.Sequential(nn.Flatten(), layer)


@pytest.mark.parametrize("make", [with_batch_norm, nearest_mean])
@pytest.mark.parametrize("scale", ["unit", "bytes"])
def test_plain_scales_are_found(make, scale):
    source = as_source((PIXELS, LABELS), model=make(SCALES[scale]))
    torch.testing.assert_close(source.example(4), SCALES[scale][:4])
    assert source.preprocessing["divisor"] == (255 if scale == "unit" else 1)


@pytest.mark.parametrize("make", [with_batch_norm, nearest_mean])
@pytest.mark.parametrize("pixels", [PIXELS, PIXELS.float()])
def test_a_model_that_wants_normalised_pixels_stops_raw_ones(make, pixels):
    model = make(SCALES["signed"])
    with pytest.raises(NetslimError, match=r"raw pixels.*--mean"):
        as_source((pixels, LABELS), model=model)
    model.preprocessing = {"divisor": 255}
    assert as_source((pixels, LABELS), model=model).example(9).max() == 1
    assert not any(layer._forward_pre_hooks for layer in model.modules())


@pytest.mark.parametrize("seed", range(8))
def test_untrained_models_raise_no_alarm(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(1, 16, 7, 7), nn.BatchNorm2d(16), nn.Flatten(), nn.Linear(256, 2))
    model[1].running_var.uniform_(0.5, 1.5)
    labels = (torch.rand(600) < seed / 8).long()
    assert as_source((PIXELS, labels), model=model).preprocessing["divisor"] == 255
    assert torch.equal(as_source((PIXELS.float(), labels), model=model).example(2), SCALES["bytes"][:2])


def trained(inputs, activation):
    layers = nn.Conv2d(1, 8, 4, 4), activation(), nn.Flatten(), nn.Linear(392, 10)
    model = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in torch.randint(600, (120, 32)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[batch]), LABELS[batch]).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_raw_pixels_stop_without_labels_and_far_above_chance(activation):
    normalised, plain = trained(SCALES["signed"], activation), trained(SCALES["unit"], activation)
    assert (normalised(SCALES["unit"]).argmax(1) == LABELS).float().mean() > 0.25
    resampled = SCALES["bytes"] * 0.99
    for data in (PIXELS, (PIXELS, LABELS), SCALES["bytes"], resampled, {"input": resampled}):
        with pytest.raises(NetslimError, match="raw pixels"):
            as_source(data, model=normalised)
    with pytest.raises(NetslimError, match="raw pixels"):
        as_source(PIXELS, model=normalised, transform=lambda image: image.float())
    for data in (PIXELS, (PIXELS, LABELS)):
        assert as_source(data, model=nn.Sequential(plain, nn.Softmax(1))).preprocessing["divisor"] == 255


def test_raw_floats_stop_a_model_that_does_not_classify():
    segmenter = nn.Conv2d(1, 4, 3)
    nn.init.normal_(segmenter.weight)
    with pytest.raises(NetslimError, match=r"raw pixels.*--divisor 255"):
        as_source(SCALES["bytes"], model=segmenter)
