import numpy as np
import pandas as pd
import pytest
from torch import nn

import netslim
from netslim import NetslimError


@pytest.fixture
def table():
    values = np.random.default_rng(0).normal(size=(300, 3)).round(2)
    return pd.DataFrame(values, columns=["width", "height", "weight"]).assign(label=(values[:, 0] > 0) * 1)


@pytest.fixture(params=["csv", "frame"])
def given(request, tmp_path):
    def as_user_would(frame):
        frame.to_csv(path := tmp_path / f"{'-'.join(frame)}.csv", index=False)
        return path if request.param == "csv" else frame

    return as_user_would


def test_columns_are_matched_by_heading_in_validation_and_in_files(table, given, tmp_path):
    model, other = nn.Linear(3, 2), table[["label", "weight", "width", "height"]].rename(columns=str.title)
    history = netslim.train(model, given(table), 10, validation=given(other), lr=0.1)
    assert history.epochs[-1].validation.top1 > 95
    file = netslim.export(model, model.weight[:1], tmp_path / "m.onnx")
    assert netslim.evaluate(file, given(other)).top1 == netslim.evaluate(model, given(table)).top1 > 95


def test_other_headings_are_refused_unless_the_model_is_learning_them(table, given):
    model, other = nn.Linear(3, 2), table.rename(columns={"height": "depth"})
    netslim.train(model, given(table), 1)
    with pytest.raises(NetslimError, match=r"differ from those .* 'depth', 'height'"):
        netslim.evaluate(model, given(other))
    netslim.train(model, given(other), 1)
    assert model.preprocessing["columns"] == ["width", "depth", "weight"]
