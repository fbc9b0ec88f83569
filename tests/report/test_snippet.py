"""Snippets run in each plain runtime, and must answer as the model does on netslim's own preprocessing."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

import netslim
from netslim.data import as_source
from netslim.report import snippet
from netslim.report.answers import answers
from netslim.training import predict

PHOTOS = [
    Image.fromarray(pixels).resize((41, 30))
    for pixels in np.random.default_rng(0).integers(256, size=(16, 6, 6, 3), dtype=np.uint8)
]


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def predictor(path, **options):
    source = snippet(path, **options)
    assert "netslim" not in source
    Path("run.py").write_text(source, encoding="utf-8")
    return runpy.run_path("run.py")["predict"]


@pytest.mark.parametrize(
    ("name", "record", "options"),
    [
        ("m.onnx", {"crop": 0.875, "interpolation": "bicubic"}, {}),
        ("it's.onnx", {"resize": "stretch", "channels": 1, "mean": [0.1], "std": [2.0]}, {"dynamic": False}),
        ("m.xml", {}, {}),
        ("m.tflite", {}, {"int8": PHOTOS, "batch_size": 3}),
    ],
)
def test_an_image_is_prepared_as_netslim_prepares_it(name, record, options):
    model = nn.Sequential(nn.Conv2d(record.get("channels", 3), 4, 3), nn.Flatten(), nn.Linear(320, 5))
    model = netslim.load(model, size=(10, 12), mean=[0.4, 0.5, 0.6], std=[0.2, 0.3, 0.4])
    model.preprocessing |= record
    data = as_source(PHOTOS, model=model)
    model.preprocessing = data.preprocessing
    path = netslim.export(model, data.example(2), name, **options)
    PHOTOS[0].save("photo.png")
    expected = predict(model, data)[0].numpy()
    np.testing.assert_allclose(
        predictor(path)("photo.png"), expected, atol=0.03 if "int8" in options else 1e-4
    )


def test_arrays_feed_several_inputs_and_the_chosen_output_comes_back():
    class Two(nn.Linear):
        def forward(self, a, b):
            return {"sum": a + b, "mapped": super().forward(a - b)}

    model, (a, b) = Two(3, 2), torch.randn(2, 2, 3)
    path = netslim.export(model, (a, b), "m.onnx")
    np.save("a.npy", a[0])
    np.save("b.npy", b[0])
    found = predictor(path, output="mapped")("a.npy", "b.npy")
    np.testing.assert_allclose(found, model(a, b)["mapped"][0].detach(), atol=1e-5)


def test_a_text_model_gets_its_tokenizer_and_its_report_shows_sentences():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained("bert")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=8, max_position_embeddings=9, initializer_range=1.0, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained("bert")
    model = netslim.load(Path("bert").absolute())
    sentences = [" ".join(np.random.choice(words[5:], 2 + count % 4)) for count in range(30)]
    result = netslim.compress(model, sentences, minutes=1e-4, out=".", device="cpu")
    assert "Agreement by class" in result.report_path.read_text(encoding="utf-8")
    long = "good bad film " * 5
    np.testing.assert_allclose(predictor(result.path)(long), predict(model, [long])[0], atol=1e-3)
    object.__setattr__(result.evidence, "after", -result.evidence.before)
    shown = [sample.text for sample in answers(result).samples]
    assert shown and set(shown) <= set(sentences)
