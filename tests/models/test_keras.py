import json
import os
import zipfile

import h5py
import numpy as np
import pytest
import torch
from torch import nn

import netslim
from netslim import NetslimError
from netslim.models.keras import load_keras

os.environ["KERAS_BACKEND"] = "torch"
import keras
from keras import layers as L

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _seed_keras():
    keras.utils.set_random_seed(0)  # its initializers draw from Python's generator


def randomised(model):
    """Fresh layers have zero biases and unit statistics, which would hide mistakes."""
    for variable in model.weights:
        if "float" in variable.dtype and len(variable.shape) == 1:
            variable.assign(
                torch.rand(variable.shape)
                + (0.5 if variable.name in ("gamma", "moving_variance", "variance") else -0.5)
            )
    for layer in model._flatten_layers():
        if isinstance(layer, L.Normalization):
            layer.finalize_state()
    return model


def sequence(shape, *layers):
    return keras.Sequential([keras.Input(shape), *layers])


def convolutions():
    return sequence(
        (12, 11, 3),
        L.Conv2D(8, 3, 2, "same", activation="relu"),
        L.GroupNormalization(2),  # early: on nearly constant values it would magnify rounding
        L.DepthwiseConv2D(2, padding="same", depth_multiplier=2, use_bias=False),
        L.BatchNormalization(scale=False),
        L.ReLU(6.0),
        L.SeparableConv2D(8, (3, 1), padding="same", dilation_rate=2, activation="swish"),
        L.Conv2DTranspose(4, 3, 2, "same"),
        L.PReLU(shared_axes=[1, 2], alpha_initializer="glorot_uniform"),
        L.Conv2D(4, 1, groups=2, activation="hard_sigmoid"),
        L.ZeroPadding2D(((0, 1), (2, 0))),
        L.MaxPooling2D(3, 2, "same"),
        L.AveragePooling2D(2, 1, "same"),
        L.Cropping2D(((1, 0), (0, 2))),
        L.UpSampling2D(2, interpolation="bilinear"),
        L.Dense(3, activation="gelu"),
        L.SpatialDropout2D(0.5),
        L.Flatten(),
        L.Dense(5, activation="softmax"),
    )


def signals():
    return sequence(
        (None, 4),
        L.Conv1D(6, 3, padding="causal", dilation_rate=2),
        L.LeakyReLU(0.1),
        L.MaxPooling1D(2, padding="same"),
        L.SeparableConv1D(6, 4, strides=2, padding="same"),
        L.LayerNormalization(),
        L.ZeroPadding1D((1, 2)),
        L.DepthwiseConv1D(3, activation="elu"),
        L.UpSampling1D(2),
        L.Conv1DTranspose(4, 2, 3),
        L.Cropping1D((1, 0)),
        L.AveragePooling1D(3, 1, "same"),
        L.Softmax(axis=1),
        L.GlobalMaxPooling1D(),
        L.RepeatVector(2),
        L.Permute((2, 1)),
        L.Reshape((8,)),
    )


def preprocessing():
    adapted = L.Normalization()
    adapted.adapt(np.random.default_rng(0).random((4, 2, 2, 3)))
    return sequence(
        (10, 14, 3),
        L.RandomFlip(),
        L.Resizing(9, 7, crop_to_aspect_ratio=True),
        L.CenterCrop(6, 6),
        L.Resizing(9, 10, "nearest"),
        L.Rescaling([1.0, 2.0, 3.0], -0.5),
        adapted,
        L.Normalization(mean=[0.1, 0.2, 0.3], variance=[2.0, 3.0, 4.0], invert=True),
        L.ReLU(1.0, 0.2, 0.1),
    )


def nested():
    """Shared and frozen layers, models inside models, gates, operators, and several inputs and outputs."""
    x = keras.Input((6, 6, 4))
    frozen = L.Conv2D(4, 1, trainable=False)
    inner = keras.Model(x, L.Conv2D(4, 3, padding="same")(L.BatchNormalization()(frozen(x))))
    head = sequence((8,), L.BatchNormalization(), L.Dense(4, name="training"))
    image, extra = keras.Input((6, 6, 4), name="image"), keras.Input((4,), name="extra")
    shared = L.Conv2D(4, 1, name="a-b")
    y = shared(inner(L.Activation("tanh")(shared(inner(image)))))
    gate = L.Conv2D(4, 1, activation="sigmoid")(L.Reshape((1, 1, 4))(L.GlobalAveragePooling2D()(y)))
    y = L.Concatenate()([L.Add()([L.Multiply()([y, gate]), image]), L.Multiply()([y, extra])])
    return keras.Model(
        [image, extra], [head(L.GlobalAveragePooling2D()(y)), L.Average()([y, L.Maximum()([y, y])])]
    )


def assert_matches(model, loaded):
    inputs = [torch.randn(3, *(size or 13 for size in x.shape[1:])) for x in model.inputs]
    expected = model(inputs if len(inputs) > 1 else inputs[0], training=False)
    torch.testing.assert_close(loaded(*inputs), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("make", [convolutions, signals, preprocessing, nested])
def test_live_and_saved_models_match_keras(make, tmp_path):
    model = randomised(make())
    state = torch.get_rng_state()
    loaded = netslim.load(model)
    assert torch.equal(state, torch.get_rng_state())
    assert_matches(model, loaded)
    for name in ("m.keras", "m.h5"):
        model.save(tmp_path / name)
        assert_matches(model, netslim.load(tmp_path / name))


def test_arithmetic_on_tensors_and_embeddings():
    ids = keras.Input((5,), dtype="int32")
    x = L.Embedding(9, 4)(ids)
    model = keras.Model({"ids": ids}, {"y": (1.0 - x) * 2.0 + x / 4.0})
    given = torch.randint(9, (2, 5))
    torch.testing.assert_close(load_keras(model)(ids=given), model({"ids": given}))


def test_a_keras_2_file(tmp_path):
    """Written as Keras 2 did: calls are lists, a nested model's begin at 1, and its hard sigmoid differs."""

    def layer(kind, name, *calls, **config):
        return {"class_name": kind, "name": name, "config": config, "inbound_nodes": list(calls)}

    def wired(*layers, last):
        entry = layer("InputLayer", "in", batch_input_shape=[None, 3])
        return {"layers": [entry, *layers], "input_layers": [["in", 0, 0]], "output_layers": [last]}

    dense = layer("Dense", "dense", [["in", 0, 0, {}]], use_bias=True, activation="hard_sigmoid")
    twice = layer(
        "Functional", "inner", [["in", 0, 0, {}]], [["inner", 1, 0, {}]], **wired(dense, last=["dense", 0, 0])
    )
    halved = layer("TFOpLambda", "op", ["inner", 2, 0, {"y": 2.0, "name": None}], function="math.truediv")
    kernel, bias = torch.randn(3, 3), torch.randn(3)
    with h5py.File(tmp_path / "m.h5", "w") as file:
        config = {"class_name": "Functional", "config": wired(twice, halved, last=["op", 0, 0])}
        file.attrs.update(keras_version=np.bytes_("2.4.0"), model_config=json.dumps(config))
        group = file.create_group("model_weights/inner")
        group.attrs["weight_names"] = np.array([b"dense/kernel:0", b"dense/bias:0"])
        group["dense/kernel:0"], group["dense/bias:0"] = kernel, bias
    x = expected = torch.randn(4, 3)
    for _ in range(2):
        expected = (0.2 * (expected @ kernel + bias) + 0.5).clamp(0, 1)
    torch.testing.assert_close(netslim.load(tmp_path / "m.h5")(x), expected / 2)


def test_the_verbs_work_and_channels_are_pruned_across_flatten(tmp_path):
    stages = L.Conv2D(8, 3, 2, "same", activation="relu", name="conv"), L.MaxPooling2D(), L.Flatten()
    model = netslim.load(sequence((8, 8, 1), *stages, L.Dense(3, activation="softmax", name="dense")))
    assert isinstance(model.conv, nn.Conv2d) and isinstance(model.dense, nn.Linear)
    y = torch.arange(96) % 3
    x = torch.randn(96, 8, 8, 1) / 4 + y.view(-1, 1, 1, 1) - 1
    netslim.train(model, (x, y), epochs=10, batch_size=16, lr=0.02, progress=False)
    small = netslim.prune(model, (x, y), amount=0.5)
    assert (small.conv.out_channels, small.dense.in_features) == (4, 16)
    assert netslim.evaluate(netslim.export(small, x[:1], tmp_path / "m.onnx", int8=x), (x, y)).top1 > 90
    with pytest.raises(NetslimError, match="channels last"):
        model(x.permute(0, 3, 1, 2))


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_lambda_layers_are_refused_without_running(name, tmp_path):
    sequence((3,), L.Dense(2), L.Lambda(lambda x: 2 * x, name="double")).save(tmp_path / name)
    with pytest.raises(NetslimError, match="'double' is a Lambda, which is stored as Python code"):
        netslim.load(tmp_path / name)


def test_what_cannot_be_loaded_is_named(tmp_path):
    with pytest.raises(NetslimError, match=r"LSTM \(layer 'memory'\)"):
        netslim.load(sequence((4, 3), L.LSTM(2, name="memory")))
    with pytest.raises(NetslimError, match=r"'words' \(Embedding\) has mask_zero=True"):
        netslim.load(sequence((4,), L.Embedding(3, 2, mask_zero=True, name="words")))
    with pytest.raises(NetslimError, match="the custom Dense"):
        netslim.load(sequence((3,), type("Dense", (L.Dense,), {"__module__": "mine"})(2)))
    model = sequence((3,), L.Dense(2))
    model.save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(NetslimError, match=r"weights but no architecture.*load_weights"):
        netslim.load(tmp_path / "m.weights.h5")
    for path in (tmp_path / "m.keras", tmp_path / "m.h5"):
        model.save(path)
        path.write_bytes(path.read_bytes()[:-900])
        with pytest.raises(NetslimError, match="cut off"):
            netslim.load(path)


def test_weights_from_outside_the_file_or_from_pickles_are_refused(tmp_path):
    model = sequence((3,), L.Dense(2))
    model.save(tmp_path / "m.h5")
    with h5py.File(tmp_path / "m.h5", "r+") as file:
        file["model_weights/elsewhere"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/")
    with pytest.raises(NetslimError, match="points outside the file"):
        netslim.load(tmp_path / "m.h5")
    model.save(tmp_path / "m.keras")
    with zipfile.ZipFile(tmp_path / "m.keras") as old, zipfile.ZipFile(tmp_path / "npz.keras", "w") as new:
        for name in old.namelist():
            new.writestr(name.replace(".h5", ".npz"), old.read(name))
    with pytest.raises(NetslimError, match="pickled"):
        netslim.load(tmp_path / "npz.keras")
