import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import netslim
from netslim.data import as_source
from netslim.errors import NetslimError
from netslim.training import Teacher, distill, evaluate, predict, train
from netslim.training.features import LAST, Match, tapped


@pytest.fixture
def teacher(convnet, images):
    train(convnet, images, 4, batch_size=16)
    return convnet


class Counted:
    """A teacher that is no module, as an exported file's runner is."""

    def __init__(self, model):
        self.model, self.samples = model.eval(), 0

    def __call__(self, x):
        self.samples += len(x)
        return self.model(x)


@pytest.mark.parametrize("form", ["module", "softmax", "outputs"])
def test_a_step_follows_hintons_loss(mlp, points, form):
    teacher, plain = nn.Linear(8, 3), copy.deepcopy(mlp)
    logits, taught = plain(points[0]), teacher(points[0]).detach()
    soft = -((taught / 4).softmax(1) * (logits / 4).log_softmax(1)).sum(1).mean() * 16
    (0.7 * soft + 0.3 * functional.cross_entropy(logits, points[1])).backward()
    teacher = {"module": teacher, "softmax": nn.Sequential(teacher, nn.Softmax(1)), "outputs": taught}[form]
    options = {"optimizer": "sgd", "lr": 1.0, "schedule": "constant", "batch_size": 200}
    distill(mlp, teacher, points, 1, temperature=4, label_weight=0.3, **options)
    for new, old in zip(mlp.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(new, old - old.grad)


@pytest.mark.parametrize("features", [False, True, ["norm"], {"conv": "fc"}])
def test_no_labels_are_needed_and_the_teacher_is_untouched(
    teacher, narrow_convnet, images, same_weights, features
):
    before = copy.deepcopy(teacher)
    history = distill(narrow_convnet, teacher, images[0], 8, 0.2, features=features, batch_size=16)
    assert history.best.top1 > 90 and evaluate(narrow_convnet, images).top1 > 90
    assert same_weights(teacher, before) and teacher.training and teacher.conv.weight.is_contiguous()
    layers = [*teacher.modules(), *narrow_convnet.modules()]
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers)


def test_the_temperature_follows_the_teachers_scale(mlp, points, same_weights):
    named, outputs = copy.deepcopy(mlp), 15 * functional.one_hot(points[1]).float()
    distill(mlp, outputs, points, 1)
    distill(named, outputs, points, 1, temperature=3)
    assert same_weights(mlp, named)


def test_the_teacher_answers_once_unless_the_inputs_change(teacher, narrow_convnet, images):
    counted, source = Counted(teacher), as_source(images)
    remembered = Teacher(counted)
    distill(narrow_convnet, remembered, source, 1)
    distill(narrow_convnet, remembered, source, 3)
    assert 200 <= counted.samples < 200 + 2 * 80  # each call also looks at one batch
    counted.samples = 0
    distill(narrow_convnet, counted, source, 3, augment="flip mixup")
    distill(narrow_convnet, counted, images, 3, transform=lambda x: x + torch.rand(()))
    assert 1200 <= counted.samples < 1200 + 2 * 80


def test_kept_answers_are_those_of_the_same_samples(teacher, narrow_convnet, images):
    given = copy.deepcopy(narrow_convnet)
    distill(given, predict(teacher, images), images, 3, optimizer="sgd")
    distill(narrow_convnet, teacher, images, 3, optimizer="sgd")
    torch.testing.assert_close(given.state_dict(), narrow_convnet.state_dict())


def test_outputs_per_token_with_batches_of_any_length():
    def pad(rows):
        return nn.utils.rnn.pad_sequence(rows, batch_first=True)

    rows = [torch.randint(1, 6, (3 + (index % 9 == 0),)) for index in range(60)]
    student, teacher = nn.Embedding(6, 4), nn.Embedding(6, 4)
    distill(student, teacher, torch.utils.data.DataLoader(rows, 4, collate_fn=pad), 6, lr=0.2)
    torch.testing.assert_close(student.weight.softmax(1), teacher.weight.softmax(1), atol=0.05, rtol=0)


def test_values_are_matched_with_the_users_loss(points):
    student, teacher = nn.Linear(8, 4), nn.Linear(8, 4)
    history = distill(student, teacher, points[0], 30, 0.1, loss=functional.mse_loss, lr=0.05, batch_size=32)
    assert history.best.top1 is None and history.best.loss < 1e-3


def test_the_last_feature_map_is_found(convnet, images):
    with tapped(convnet.eval(), [LAST], "student") as taps:
        convnet(images[0])
    expected = functional.max_pool2d(convnet.norm(convnet.conv(images[0])).relu(), 2)
    assert torch.equal(taps[0], expected)


@pytest.mark.parametrize("axis", [1, 3])
def test_an_adapter_starts_at_the_best_fit(axis):
    ours = torch.randn(64, 5, 6, 4)
    ours, theirs = (x.movedim(-1, axis) for x in (ours, ours @ torch.randn(4, 7) + 1))
    assert Match(ours, theirs)(ours, theirs) < 0.01


def test_bad_teachers_are_refused(mlp, points):
    cases = [
        (mlp, {}, "shares layers"),
        (nn.Linear(8, 5), {}, "same classes"),
        (nn.Linear(7, 3), {}, "cannot run"),
        (torch.zeros(10, 3), {}, "200 samples"),
        (torch.zeros(200, 3), {"augment": "mixup"}, "not its outputs"),
        (nn.Linear(8, 3), {"features": ["0"]}, "teacher has no layer"),
        (nn.Linear(8, 3), {"temperature": 0}, "temperature=0"),
        (nn.Linear(8, 3), {"label_weight": 0.5}, "needs labels"),
    ]
    for teacher, options, message in cases:
        with pytest.raises(NetslimError, match=message):
            distill(mlp, teacher, points[0], **options)


def test_an_exported_file_teaches_a_captured_network(teacher, narrow_convnet, images, tmp_path):
    path = netslim.export(teacher, images[0][:1], tmp_path / "teacher.onnx", progress=False)
    student = netslim.simplify(narrow_convnet, images[0][:1])
    history = netslim.distill(student, path, images[0], epochs=6, validation=images, batch_size=16)
    assert netslim.evaluate(student, images).top1 == history.best.top1 > 90
    assert distill(student, teacher, images, 1, features=True).epochs[0].train.top1 > 90
