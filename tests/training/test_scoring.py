import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from netslim.errors import NetslimError
from netslim.training import as_logits, evaluate, predict
from netslim.training.augment import Augment
from netslim.training.rates import default_rates, looks_trained


@pytest.mark.parametrize("batch_size", [1, 7, 500])
def test_a_score_is_the_same_at_any_batch_size(batch_size):
    logits, labels = torch.randn(101, 12), torch.randint(12, (101,))
    places = (logits.argsort(1, descending=True) == labels[:, None]).nonzero()[:, 1]
    score = evaluate(lambda x: x, (logits, labels), batch_size=batch_size, metric=lambda x, _: x.std())
    assert score.top1 == pytest.approx(100 * int((places == 0).sum()) / 101)
    assert score.top5 == pytest.approx(100 * int((places < 5).sum()) / 101)
    assert score.loss == pytest.approx(functional.cross_entropy(logits, labels).item())
    assert (score.samples, score.metric) == (101, pytest.approx(logits.std().item()))


def test_equal_outputs_are_not_all_right(points):
    assert evaluate(lambda x: torch.zeros(len(x), 3), points).top1 == pytest.approx(33.5)


def test_predict_gives_eval_outputs_and_changes_nothing(convnet, images, same_weights):
    before, storage = copy.deepcopy(convnet), convnet.conv.weight.data_ptr()
    outputs = predict(convnet, images, batch_size=33)
    assert convnet.training and same_weights(convnet, before) and convnet.conv.weight.data_ptr() == storage
    torch.testing.assert_close(outputs, before.eval()(images[0]))


def test_a_model_that_writes_through_a_view_keeps_its_layout(images):
    class Writer(nn.Conv2d):
        def forward(self, x):
            x = super().forward(x)
            x.view(len(x), -1)[:, :20] = 0
            return x

    model = Writer(2, 4, 3)
    torch.testing.assert_close(predict(model, images), model(images[0]))


def test_output_selects_from_nested_results(mlp, points):
    score = evaluate(lambda x: {"other": x, "scores": mlp(x)}, points, output="scores", metric="top1")
    assert score.metric == evaluate(mlp, points).top1


def test_probabilities_rounded_to_int8_are_recognised():
    logits = torch.randn(50, 10) * 3
    assert as_logits(logits) is logits
    rounded = (logits.softmax(1) * 256).round() / 256
    torch.testing.assert_close(as_logits(rounded).softmax(1), logits.softmax(1), atol=0.02, rtol=0)


def test_what_cannot_be_scored_is_refused(mlp, points):
    with pytest.raises(NetslimError, match="needs labels"):
        evaluate(mlp, points[0])
    with pytest.raises(NetslimError, match="NaN"):
        evaluate(lambda x: mlp(x) / 0 * 0, points)


@pytest.mark.parametrize("shape", [(3, 16, 24), (16, 24, 3), (16, 24)])
def test_each_crop_is_a_window_of_its_own_image(shape):
    images = torch.randn(40, *shape)
    moved, _, _ = Augment(["crop", "flip"], images, None)(images, None)
    planes = (x.reshape(40, -1, 16, 24) if shape[-1] != 3 else x.movedim(3, 1) for x in (images, moved))
    found = set()
    for image, crop in zip(*planes, strict=True):
        windows = functional.pad(image, (3, 3, 2, 2), "reflect").unfold(1, 16, 1).unfold(2, 24, 1)
        equal = torch.stack([windows, windows.flip(-1)]) == crop[:, None, None]
        (place,) = equal.all((1, 4, 5)).nonzero().tolist()
        found.add(tuple(place))
    assert len(found) > 20


@pytest.mark.parametrize("draw", [nn.init.kaiming_uniform_, nn.init.normal_, nn.init.orthogonal_])
def test_new_weights_are_told_from_trained_ones(draw):
    for shape in [(10, 500), (20, 1, 5, 5), (64, 64, 3, 3), (3000, 200)]:
        weight = draw(torch.empty(shape))
        assert looks_trained(weight) is False
        pattern = torch.randn(len(weight), 1) * torch.randn(weight[0].numel())
        assert looks_trained(weight + weight.std() * pattern.view(shape))


def test_a_trained_body_moves_gently_under_a_new_head():
    model = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300), nn.Linear(300, 2))
    new = default_rates(model, hesitates=True)
    for layer in model[:2]:
        layer.weight.data += 0.01 * torch.randn(300, 4) @ torch.randn(4, 300)
    tuned = default_rates(model, hesitates=True)
    assert new.new and not tuned.new
    assert tuned.adam["0.weight"] < new.adam["0.weight"] / 5
    assert tuned.adam["2.weight"] == new.adam["2.weight"] > 5 * default_rates(model, False).adam["2.weight"]
