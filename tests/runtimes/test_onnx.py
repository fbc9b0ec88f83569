import collections
import copy
import json
import random

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import netslim
from netslim import NetslimError
from netslim.runtimes import copy_export, export, onnx_graph, open_file, ort, quantize, sensitivity


def kernels(path):
    """The operators that ONNX Runtime runs after its own optimisation."""
    optimised = path.with_name("optimised.onnx")
    onnx_graph.session(path, 1, optimized_model_filepath=str(optimised))
    return collections.Counter(node.op_type for node in onnx.load(optimised).graph.node)


def record(path):
    return json.loads(path.with_name(path.name + ".json").read_text())


def test_float_file_runs_in_the_plain_runtime_at_any_size(residual, images, tmp_path):
    residual.train()
    before, state = copy.deepcopy(residual.state_dict()), torch.get_rng_state()
    path = export(residual, images[:1], tmp_path / "m.onnx")
    assert residual.training and torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(residual.state_dict(), before, rtol=0, atol=0)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    assert session.get_inputs()[0].shape == ["batch", 3, "height", "width"]
    x = torch.randn(5, 3, 17, 10)
    (output,) = session.run(["output"], {"image": x.numpy()})
    np.testing.assert_allclose(output, residual.eval()(x).detach(), atol=1e-5)


def test_int8_runs_as_integer_kernels_with_weights_that_cannot_saturate(residual, images, tmp_path, error):
    plain = export(residual, images[:1], tmp_path / "float.onnx", dynamic="batch")
    path = quantize(plain, tmp_path / "int8.onnx", images)
    onnx.checker.check_model(path, full_check=True)
    assert error(open_file(path)(images), residual(images)) < 0.03
    assert record(path)["int8"]["agreement"]["top1"] > 90
    stored = [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]
    weights = [values for values in stored if values.dtype == np.int8 and values.ndim > 1]
    assert all(np.abs(values).max() == 64 for values in weights)
    assert all(set(np.abs(w).reshape(len(w), -1).max(1)) <= {0, 64} for w in weights)  # a scale per channel
    found = kernels(path)
    assert (found["QuantizeLinear"], found["QLinearAdd"], found["QGemm"]) == (1, 1, 1)
    assert not found.keys() & {"DequantizeLinear", "Relu", "Pad", "Slice", "Add"}
    with pytest.raises(NetslimError, match=r"takes image \(any, 3, 12, 12\), but got shape \(1, 3, 9, 9\)"):
        open_file(path)(torch.zeros(1, 3, 9, 9))


def test_a_grey_stem_and_its_pooling_stay_in_float(tmp_path, error):
    stages = [
        nn.Conv2d(1, 16, 3),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3),
        nn.MaxPool2d(2),
        nn.ReLU(),
    ]
    model, x = nn.Sequential(*stages, nn.Flatten(), nn.Linear(64, 5)), torch.randn(32, 1, 14, 14)
    path = export(model, x[:1], tmp_path / "m.onnx", int8=x)
    assert error(open_file(path)(x), model(x)) < 0.05
    assert kernels(path)["QLinearConv"] == 1
    order = [node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node]
    assert order.index("MaxPool") < order.index("QuantizeLinear")


@pytest.mark.parametrize("converter", ort.CONVERTERS)
def test_both_converters_keep_names_and_a_free_length(converter, attending, sentences, tmp_path, monkeypatch):
    monkeypatch.setattr(ort, "CONVERTERS", [converter])
    runner = open_file(export(attending, sentences(1, 6), tmp_path / "m.onnx"))
    assert [port.name for port in runner.inputs + runner.outputs] == [
        "input_ids",
        "attention_mask",
        "logits",
        "hidden",
    ]
    batch = sentences(3, 11)
    torch.testing.assert_close(runner(**dict(reversed(batch.items()))), attending(**batch), atol=1e-5, rtol=0)
    with pytest.raises(NetslimError, match="Pass exactly those inputs"):
        runner(input_ids=batch["input_ids"])


@pytest.mark.parametrize("int8", [False, True])
def test_a_residual_sum_is_not_fused_into_the_slow_layer_norm(int8, tmp_path, error):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)

        def forward(self, x):
            return self.layer(x)

    model, x = Block().eval(), torch.randn(8, 5, 32)
    path = export(model, x, tmp_path / "m.onnx", int8=x if int8 else None, dynamic=False)
    assert error(open_file(path)(x), model(x)) < (0.05 if int8 else 1e-5)
    found = kernels(path)
    assert (found["LayerNormalization"], found["SkipLayerNormalization"]) == (2, 0)


def save_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"[PAD]": 0, "good": 1, "bad": 2}, "[PAD]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]").save_pretrained(folder)
    return folder


def test_transformers_get_dynamic_int8_and_their_tokenizer(attending, sentences, tmp_path, error):
    from transformers import AutoTokenizer

    save_tokenizer(tmp_path / "hub")
    attending.preprocessing = {"tokenizer": str(tmp_path / "hub"), "classes": ["no", "maybe", "yes"]}
    batch = sentences(16, 8)
    first = export(attending, sentences(1, 6), tmp_path / "m.onnx", int8=batch)
    path = copy_export(first, tmp_path / "elsewhere" / "best.onnx")
    runner = open_file(path)
    assert error(runner(**batch)["logits"], attending(**batch)["logits"]) < 0.05
    assert kernels(path).keys() & {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"}
    assert runner.preprocessing["classes"] == ["no", "maybe", "yes"]
    saved = AutoTokenizer.from_pretrained(path.parent / record(path)["preprocessing"]["tokenizer"])
    assert saved("bad good")["input_ids"] == [2, 1]


def test_a_model_that_transformers_loaded_brings_its_tokenizer_and_labels(tmp_path):
    import transformers

    sizes = {"vocab_size": 3, "dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2}
    config = transformers.DistilBertConfig(**sizes, id2label={0: "no", 1: "yes"})
    transformers.DistilBertForSequenceClassification(config).save_pretrained(save_tokenizer(tmp_path / "hub"))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "hub")
    example = {"input_ids": torch.tensor([[1, 2, 1]]), "attention_mask": torch.ones(1, 3).long()}
    path = netslim.export(model, example, tmp_path / "m.onnx")
    assert not hasattr(model, "preprocessing")
    assert [port.shape for port in onnxruntime.InferenceSession(path).get_inputs()] == [
        ["batch", "sequence"]
    ] * 2
    assert record(path)["preprocessing"]["classes"] == ["no", "yes"]
    assert netslim.evaluate(path, (["good bad", "good bad"], ["no", "yes"])).top1 == 50


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        x = self.first(x)
        return self.second(x + torch.rand_like(x))


def test_a_mismatch_names_the_first_step_that_differs_and_keeps_the_earlier_file(tmp_path):
    path = tmp_path / "m.onnx"
    path.write_text("earlier")
    with pytest.raises(NetslimError, match="first at operator rand_like, after layer first"):
        export(Noisy(), torch.randn(2, 4), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_sensitive_layers_are_found_and_a_collapse_is_refused(tmp_path, error):
    model = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(16, 16, bias=False), nn.ReLU())))[
        :-1
    ]
    with torch.no_grad():  # one huge feature, which the next layer ignores, leaves no levels for the others
        model[2].weight[0] = model[2].weight[0].abs() * 1e4
        model[4].weight[:, 0] = 0
    x = torch.randn(64, 16)
    assert next(iter(sensitivity(model, x))) == "4"
    with pytest.raises(NetslimError, match="int8 no longer agrees with float"):
        export(model, x[:1], tmp_path / "m.onnx", int8=x, keep_float=[])
    assert not list(tmp_path.iterdir())
    path = export(model, x[:1], tmp_path / "m.onnx", int8=x)
    assert record(path)["int8"]["kept_float"] == ["4"]
    assert error(open_file(path)(x), model(x)) < 0.1


def test_operators_that_the_runtime_expands_are_told_apart(images, tmp_path, error):
    model = nn.Sequential(*(layer for n in (3, 8, 8) for layer in (nn.Conv2d(n, 8, 3), nn.Hardswish())))
    assert (
        error(open_file(export(model, images, tmp_path / "m.onnx", int8=images))(images), model(images)) < 0.1
    )


def test_an_image_size_that_the_format_cannot_free_stays_fixed(images, tmp_path, capfd):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(2))
    runner = open_file(export(model, images[:1], tmp_path / "m.onnx"))
    assert runner.inputs[0].shape == (None, 3, 12, 12)
    torch.testing.assert_close(runner(images), model(images))
    assert not capfd.readouterr().out


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_channels_of_uneven_size_are_evened_out(groups, tmp_path, error):
    model = nn.Sequential(nn.Conv2d(4, 8, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, groups=groups))
    with torch.no_grad():
        model[0].weight[0] *= 50
        model[3].weight[: 8 // groups, 0] /= 50
    x = torch.randn(32, 4, 8, 8)
    even = export(model, x, tmp_path / "even.onnx", int8=x, keep_float=[])
    uneven = quantize(export(model, x, tmp_path / "float.onnx"), tmp_path / "uneven.onnx", x)
    assert error(open_file(even)(x), model(x)) < 0.5 * error(open_file(uneven)(x), model(x))


class Branching(nn.Module):
    def forward(self, x, gain=1):
        return (x * gain if x.shape[1] < 50 else -x), [x.sum(1), None]


def test_inputs_outside_the_captured_path_are_refused(tmp_path):
    runner = open_file(export(Branching(), (torch.randn(2, 5), 3), tmp_path / "m.onnx"))
    x = torch.randn(4, 20)
    scaled, (sums, nothing) = runner(x, 3)
    torch.testing.assert_close((scaled, sums, nothing), (3 * x, x.sum(1), None))
    with pytest.raises(NetslimError, match="right only where sequence < 50"):
        runner(torch.randn(4, 60), 3)
    with pytest.raises(NetslimError, match="built in"):
        runner(x, 4)


class Shuffled(nn.Module):
    """Convolutions joined by randomly chosen operators, with and without int8 kernels."""

    def __init__(self, seed):
        super().__init__()
        steps = [
            lambda x, y: F.relu(x + y),
            lambda x, y: F.relu6(y) * torch.sigmoid(x.mean((2, 3), keepdim=True)),
            lambda x, y: torch.cat([x[:, :4], F.leaky_relu(y)[:, 4:]], 1),
            lambda x, y: y + F.pad(x[:, 2:], (0, 0, 0, 0, 1, 1)),
            lambda x, y: y + torch.cat([x[:, 5:], x[:, :5]], 1),
            lambda x, y: F.relu(F.max_pool2d(F.pad(y, (0, 1, 0, 1)), 2, 1)),
            lambda x, y: F.avg_pool2d(F.hardswish(y), 3, 1, 1) + 0.5,
            lambda x, y: F.relu(y) + y,
            lambda x, y: F.pad(F.silu(y), (1, 0, 1, 0), "reflect").transpose(2, 3),
            lambda x, y: F.interpolate(y.chunk(2, 1)[0].repeat(1, 2, 1, 1), scale_factor=2.0),
        ]
        choices = random.Random(seed)
        self.steps = [steps[(3 * seed + n) % len(steps)] for n in range(4)]
        self.layers = nn.ModuleList(
            nn.Conv2d(8, 8, 3, 1, 1, groups=choices.choice([1, 2, 8])) for _ in range(3)
        )

    def forward(self, x):
        for step, layer in zip(self.steps, [*self.layers, self.layers[0]], strict=True):
            x = step(x, layer(x))
        return x


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_stay_close_in_int8(seed, tmp_path, error):
    model, x = Shuffled(seed), torch.randn(16, 8, 6, 6)
    path = export(model, x[:1], tmp_path / "m.onnx", int8=x, dynamic=False, keep_float=[])
    onnx.checker.check_model(path, full_check=True)
    assert error(open_file(path)(x), model(x)) < 0.08


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.bin", {}, "no known format"),
        ("m.onnx", {"int8": True}, "is not data"),
        ("m.onnx", {"int8": torch.full((4, 4), torch.nan)}, "NaN"),
        ("m.onnx", {"int8": torch.ones(4, 5)}, r"\(4, 5\)|\(5,\)|\(1, 5\)"),
        ("m.onnx", {"int8": torch.ones(4, 4), "keep_float": ["nowhere"]}, "nowhere"),
        ("m.onnx", {"input_names": ["a", "b"]}, "one name each"),
        ("m.onnx", {"c_array": True}, r"needs a \.tflite"),
    ],
)
def test_bad_options_are_explained(name, options, message, tmp_path):
    with pytest.raises(NetslimError, match=message):
        export(nn.Linear(4, 2), torch.ones(1, 4), tmp_path / name, **options)
    assert not list(tmp_path.iterdir())
