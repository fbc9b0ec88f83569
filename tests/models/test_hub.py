"""Tiny hub models in local folders, checked against their own libraries' preprocessing."""

import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from PIL import Image

from netslim import NetslimError, load
from netslim.data import as_source

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 12, 3), dtype=np.uint8)).resize(
    (201, 170)
)


def test_timm_brings_its_preprocessing_and_imagenet_names():
    model = load("timm:test_resnet", pretrained=False)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    inputs, labels = as_source(([PHOTO, PHOTO], ["goldfish", "n01440764"]), model=model).head(2)
    torch.testing.assert_close(inputs[0], transform(PHOTO))
    assert labels.tolist() == [1, 0]
    assert "classes" not in load("timm:test_resnet", pretrained=False, num_classes=5).preprocessing


def test_a_timm_folder(tmp_path):
    original = timm.create_model("test_resnet", num_classes=2)
    config = {"architecture": "test_resnet", "num_classes": 2, "label_names": ["no", "yes"]}
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"pretrained_cfg": {"input_size": [3, 32, 32]}})
    )
    safetensors.torch.save_file(original.state_dict(), tmp_path / "model.safetensors")
    model = load(tmp_path)
    assert torch.equal(model.fc.weight, original.fc.weight)
    assert model.preprocessing["classes"] == ["no", "yes"]


def test_a_text_model_brings_its_tokenizer_and_labels(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    tokenizer = transformers.BertTokenizer(vocab={word: place for place, word in enumerate(words)})
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    names = {0: "POSITIVE", 1: "NEGATIVE"}
    config = transformers.BertConfig(vocab_size=8, max_position_embeddings=6, id2label=names, **sizes)
    transformers.BertForSequenceClassification(config).half().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "a.tsv").write_text("sentence\tlabel\nbad\tnegative\n" + "good film " * 9 + "\tpositive\n")

    model = load(f"hf:{tmp_path}")
    source = as_source(tmp_path / "a.tsv", model=model)
    inputs, labels = source.head(2)
    assert inputs["input_ids"].tolist() == [[2, 6, 3, 0, 0, 0], [2, 5, 7, 5, 7, 3]]
    assert labels.tolist() == [1, 0] and source.lengths.tolist() == [3, 6]
    assert model(**inputs).logits.dtype == torch.float32
    pairs = as_source([("bad", "good good film"), ("good", "bad bad film")], model=model)
    assert not pairs.labelled and pairs.example(1)["token_type_ids"].any()
    assert as_source([("bad", "negative"), ("good", "positive")], model=model).head(2).labels.tolist() == [
        1,
        0,
    ]
    assert load(tmp_path, num_labels=5)(**inputs).logits.shape == (2, 5)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViTImageProcessor", {"size": {"height": 24, "width": 32}}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 28}, "crop_pct": 0.875}),
        ("BitImageProcessor", {"size": {"shortest_edge": 32}, "crop_size": {"height": 28, "width": 28}}),
    ],
)
def test_an_image_model_brings_its_processor(tmp_path, kind, settings):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    processor = getattr(transformers, kind)(**settings)
    processor.save_pretrained(tmp_path)
    inputs = as_source([PHOTO], model=load(tmp_path)).example()
    # The two libraries round a resized pixel differently, by up to two levels.
    torch.testing.assert_close(inputs, processor(PHOTO, return_tensors="pt").pixel_values, atol=0.04, rtol=0)


def test_code_in_a_hub_folder_is_not_run(tmp_path):
    config = {"model_type": "mine", "architectures": ["Mine"], "auto_map": {"AutoModel": "mine.Mine"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(NetslimError, match="no code is run"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_sentence_embedder_pools_as_its_repository_says(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    transformers.BertTokenizer(vocab={word: place for place, word in enumerate(words)}).save_pretrained(
        tmp_path
    )
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    encoder = transformers.BertModel(transformers.BertConfig(vocab_size=8, **sizes)).eval()
    encoder.save_pretrained(tmp_path)
    steps = [{"type": f"models.{kind}", "path": ""} for kind in ("Transformer", "Normalize")]
    (tmp_path / "modules.json").write_text(json.dumps([*steps, {"type": "models.Pooling", "path": "pool"}]))
    (tmp_path / "pool").mkdir()
    (tmp_path / "pool/config.json").write_text('{"pooling_mode_mean_tokens": true}')

    model = load(tmp_path)
    mean = encoder(torch.tensor([[2, 6, 3]]))[0].mean(1)[0]
    embeddings = model(**as_source(["bad", "good good film"], model=model).example(2))
    torch.testing.assert_close(embeddings[0], mean / mean.norm())
    assert isinstance(load(tmp_path, architecture="BertModel"), transformers.BertModel)
    (tmp_path / "pool/config.json").write_text('{"pooling_mode_max_tokens": true}')
    with pytest.raises(NetslimError, match="architecture=BertModel"):
        load(tmp_path)
