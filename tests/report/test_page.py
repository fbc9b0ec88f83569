"""The HTML report of real `compress` runs, and its snippet, run as a user would run it."""

import base64
import copy
import dataclasses
import io
import json
import re
import runpy
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import netslim
from netslim import graph
from netslim.pruning import Selection
from netslim.report import plot_candidates
from netslim.report.answers import answers
from netslim.report.layers import changes, obstacles
from netslim.report.page import add_report
from netslim.training import predict

NAMES = ["<script>alert(1)</script>", '"><img src=http://example.com/x>', "$a_b$ & {{ 7 * 7 }}", "crème"]
NO_SEARCH = {"minutes": 1e-4, "progress": False}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append((self.tags[-1][0] if self.tags else "", text))

    def under(self, tag):
        return [text for parent, text in self.texts if parent == tag and text.strip()]


def pictures(count, seed):
    """Bytes, in four classes: which quarter of a noisy image is brighter."""
    random = np.random.default_rng(seed)
    labels = random.integers(4, size=count)
    bright = np.eye(4)[labels].reshape(-1, 2, 2, 1).repeat(4, 1).repeat(4, 2)
    return (random.integers(200, size=(count, 8, 8, 3)) + 25 * bright).astype(np.uint8), labels


def with_change(result, model):
    """The result as if the search had ended at `model`. What a real one finds follows the clock."""
    evidence = result.evidence
    after = dataclasses.replace(result.after, ms=result.before.ms / 2, drop=0.5, made_by="halving")
    return dataclasses.replace(
        result,
        model=model,
        after=after,
        candidates=[*result.candidates, after],
        evidence=dataclasses.replace(evidence, after=predict(model, evidence.source)),
    )


def halved(result):
    evidence = result.evidence
    return with_change(result, netslim.prune(evidence.original, amount=0.5, example=evidence.example))


def picture_in(address):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 24), nn.LayerNorm(24)]
    model = nn.Sequential(*layers, nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, 4))
    model = netslim.load(model, size=8, mean=[0.4, 0.5, 0.6], std=[0.2, 0.3, 0.4], class_names=NAMES)
    netslim.train(model, pictures(1000, 0), device="cpu")
    out = tmp_path_factory.mktemp("private")
    return netslim.compress(model, pictures(100, 0), pictures(300, 1), out=out, device="cpu", **NO_SEARCH)


def test_compress_writes_the_page_and_names_it(run):
    assert run.report_path == run.path.with_suffix(".html") and str(run.report_path) in repr(run)
    assert json.loads(run.record_path.read_text())["compress"]["report_path"] == str(run.report_path)
    page = Page(run.report_path)
    assert page.under("h1") == ["The original stays"] and len(page.under("h2")) == 7
    assert str(run.path.parent) not in run.report_path.read_text(encoding="utf-8")


def test_names_stay_text_and_nothing_is_loaded(run, tmp_path):
    changed = dataclasses.replace(halved(run), metric="$\\unknown$ <b>")
    add_report(changed, Selection(), None)
    page = Page(changed.report_path)
    assert page.under("h1")[0].startswith("2.0× faster") and set(NAMES) <= set(page.under("td"))
    assert not {"script", "link", "iframe", "a", "object"} & {tag for tag, _ in page.tags}
    addresses = [values["src"] for _, values in page.tags if "src" in values]
    assert len(addresses) > 2 and all(address.startswith("data:image/") for address in addresses)
    assert not re.search(r"url\(|@import", page.under("style")[0])


def test_the_snippet_on_the_page_names_the_class_of_a_photo(run, monkeypatch, capsys):
    monkeypatch.chdir(run.path.parent)
    (run.path.parent / "run.py").write_text(Page(run.report_path).under("pre")[0], encoding="utf-8")
    Image.fromarray(pictures(1, 5)[0][0]).save("photo.png")
    monkeypatch.setattr(sys, "argv", ["run.py", "photo.png"])
    runpy.run_path("run.py", run_name="__main__")
    assert capsys.readouterr().out.strip() == NAMES[predict(run.model, ["photo.png"]).argmax()]


def test_classes_and_changed_samples_equal_a_direct_count(run):
    changed = halved(run)
    evidence, found = changed.evidence, answers(changed)
    truth, old, new = evidence.labels, evidence.before.argmax(1), evidence.after.argmax(1)
    for label, each in enumerate(found.classes):
        shares = [100 * float((x[truth == label] == label).double().mean()) for x in (old, new)]
        assert [each.name, each.before, each.after] == [NAMES[label], *map(pytest.approx, shares)]
    assert f"on {int((old != new).sum())} of {len(truth)} " in found.overview
    images, labels = pictures(300, 1)
    for sample in found.samples:  # each picture is a held-out image, pixel for pixel, with its own label
        (place,) = np.flatnonzero((images == picture_in(sample.pictures["input"])).all((1, 2, 3)))
        assert sample.facts["label"] == NAMES[labels[place]]
        assert sample.facts["before"] != sample.facts["after"]
        assert (sample.outcome == "now wrong") == (sample.facts["before"] == sample.facts["label"])
    assert {"now wrong", "now right"} <= {sample.outcome for sample in found.samples}


def test_each_layer_that_stayed_has_its_reason(run):
    small = netslim.prune(run.evidence.original, amount={"0": 0.5}, example=run.evidence.example)
    changed = with_change(run, small)
    layers = changes(changed)
    assert [layer.fate for layer in layers] == ["narrowed", "fewer inputs", "", ""]
    reasons = {name: why for why, names in obstacles(changed, layers, Selection()).items() for name in names}
    assert reasons.keys() == {"3", "5", "7"}
    assert "statistics" in reasons["3"] and "no cut" in reasons["5"] and "outputs keep" in reasons["7"]
    assert obstacles(changed, layers, Selection(ignored=frozenset("5")))["named in ignore="] == ["5"]


def test_a_split_layer_is_followed_to_its_factors(run):
    model = copy.deepcopy(run.evidence.original)
    model.set_submodule("3", nn.Sequential(nn.Linear(576, 2), nn.Linear(2, 24)))
    split = changes(with_change(run, graph.capture(model, run.evidence.example)))[1]
    assert split.fate == "split at rank 2" and sum(layer.macs for layer in split.after) == 2 * (576 + 24)


def test_the_plot_draws_every_candidate_and_the_budget(run):
    changed = halved(run)
    more = [
        {"precision": "int8", "drop": None, "selection_drop": 2.0},
        {"drop": None, "selection_drop": float("inf")},
        {"drop": None, "selection_drop": None},
    ]
    changed.candidates += [dataclasses.replace(changed.after, **fields) for fields in more]
    (panel,) = plot_candidates(changed).axes
    lines, base = {line.get_label(): list(line.get_ydata()) for line in panel.lines}, run.before.score
    assert lines["float"] == [base, base - 0.5] and lines["int8, estimate"] == [base - 2]
    assert lines["budget"] == [base - 1] * 2 and lines["off the scale"] == [base - 5]
    assert len(lines["not scored"]) == 1 and panel.get_xlabel() == "Latency (ms)"


def test_with_a_limit_the_verdict_and_the_plots_are_about_it(run):
    limited = dataclasses.replace(halved(run), limits={"max_bytes": 20480})
    add_report(limited, Selection(), None)
    page = Page(limited.report_path)
    assert "The most accurate file found within 20.0 KiB" in page.under("p")
    assert [values.get("class") for _, values in page.tags].count("chart") == 2
    lines = {line.get_label(): line for line in plot_candidates(limited, cost="bytes").axes[0].lines}
    assert list(lines["limit"].get_xdata()) == [20, 20] and "budget" not in lines


def test_a_page_that_cannot_be_written_loses_nothing(run, tmp_path, capsys):
    (tmp_path / "model.html").mkdir()
    elsewhere = dataclasses.replace(run, path=tmp_path / "model.onnx", report_path=None)
    (tmp_path / "model.onnx.json").write_bytes(run.record_path.read_bytes())
    add_report(elsewhere, Selection(), None)
    assert elsewhere.report_path is None and "was not finished" in capsys.readouterr().err


def test_segmentation_without_labels_counts_pixels_and_draws_maps(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3, 1, bias=False))
    result = netslim.compress(model, torch.randn(40, 3, 8, 8), out=tmp_path, device="cpu", **NO_SEARCH)
    assert "Agreement by class" in Page(result.report_path).under("h2")
    found = answers(halved(result))
    assert (
        found.unit == "pixels" and sum(each.count for each in found.classes) == result.evidence.labels.numel()
    )
    old, new = (picture_in(found.samples[0].pictures[key]) for key in ("before", "after"))
    assert found.samples[0].facts == {"pixels changed": f"{(old != new).any(2).mean():.1%}"}


def test_regression_shows_the_outputs_that_moved_most(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1)), torch.randn(100, 4)
    options = {"metric": lambda a, b: -(a - b).abs().mean(), "out": tmp_path, "device": "cpu"}
    result = halved(netslim.compress(model, (x, x[:, :1]), **options, **NO_SEARCH))
    add_report(result, Selection(), None)
    largest = (result.evidence.after - result.evidence.before).abs().max()
    page = Page(result.report_path)
    assert f"moved {largest:.3g}" in page.under("b") and len(page.under("h2")) == 6
