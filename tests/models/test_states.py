"""Models in the states that people's scripts leave them in."""

import copy

import pytest
import torch
from PIL import Image
from torch import nn

import netslim
from netslim import NetslimError
from netslim.calls import move_to, tensors

IMAGES, LABELS = torch.randn(16, 3, 6, 6, generator=torch.Generator().manual_seed(0)), torch.arange(16) % 4


def network(width=8):
    stem = nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.Dropout()
    return nn.Sequential(*stem, nn.Flatten(), nn.Linear(16 * width, 4))


@pytest.mark.parametrize(
    "state",
    [
        nn.Module.train,
        nn.Module.half,
        nn.Module.bfloat16,
        nn.Module.double,
        nn.DataParallel,
        lambda model: torch.compile(model, backend="eager"),
        pytest.param(nn.Module.cuda, marks=pytest.mark.gpu),
    ],
    ids=["training", "half", "bfloat16", "double", "parallel", "compiled", "cuda"],
)
def test_each_state_gives_the_plain_models_results(state, tmp_path):
    plain = network().eval()
    model, expected = state(copy.deepcopy(plain).train()), plain(IMAGES).detach()
    before = copy.deepcopy(model.state_dict())
    file = netslim.export(model, IMAGES[:1], tmp_path / "m.onnx", progress=False)
    torch.testing.assert_close(netslim.load(file)(IMAGES), expected, atol=0.03, rtol=0)
    for pattern in ("channels", "weights"):
        pruned = netslim.prune(model, IMAGES, 0.125, pattern=pattern, progress=False)
        outputs = pruned(move_to(pruned, IMAGES)).cpu().float()
        assert torch.corrcoef(torch.stack([outputs.flatten(), expected.flatten()]))[0, 1] > 0.8
    result = netslim.compress(model, IMAGES.repeat(2, 1, 1, 1), minutes=1e-4, out=tmp_path, progress=False)
    torch.testing.assert_close(netslim.load(result.path)(IMAGES), expected, atol=0.03, rtol=0)
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_several_inputs_and_outputs_under_inference_mode(tmp_path):
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.image, self.extra = network(), nn.Linear(5, 4)

        def forward(self, image, extra):
            return (scores := self.image(image)) + self.extra(extra), {"sum": scores.sum(1), "none": None}

    inputs = IMAGES, torch.randn(16, 5)
    with torch.inference_mode():
        small = netslim.prune(Two(), (inputs, LABELS), 0.5, progress=False)
        file = netslim.export(small, inputs, tmp_path / "m.onnx", progress=False)
    torch.testing.assert_close(tensors(netslim.load(file)(*inputs)), tensors(small(*inputs)))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: network().to("meta"), "meta device"),
        (lambda: network().state_dict(), "dict of weights"),
        (lambda: nn.Sequential, "is a class"),
        (lambda: torch.jit.script(network()), "TorchScript"),
        (lambda: torch.export.export(network().eval(), (IMAGES,)).module(), "Pass the program"),
    ],
)
def test_what_cannot_be_used_is_named(make, message):
    with pytest.raises(NetslimError, match=message):
        netslim.prune(make(), IMAGES, 0.5, progress=False)


def test_an_exported_program_takes_a_folder_of_any_sizes(tmp_path):
    model = network().eval()
    for place in range(8):
        (tmp_path / "abcd"[place % 4]).mkdir(exist_ok=True)
        Image.new("RGB", (9 + place, 20), (30 * place,) * 3).save(
            tmp_path / "abcd"[place % 4] / f"{place}.png"
        )
    program = torch.export.export(model, (IMAGES[:1],))
    expected = netslim.evaluate(netslim.load(model, size=6), tmp_path)
    assert netslim.evaluate(program, tmp_path).loss == pytest.approx(expected.loss, rel=1e-5)


def test_a_lightning_module_is_built_from_its_checkpoint(tmp_path):
    class Lit(nn.Module):
        load_from_checkpoint = None

        def __init__(self, width, lr=0.1):
            super().__init__()
            self.model = network(width)

    weights, settings = Lit(5).state_dict(), {"width": 5, "lr": 0.01, "data": tmp_path}
    torch.save({"epoch": 3, "state_dict": weights, "hyper_parameters": settings}, tmp_path / "last.ckpt")
    torch.testing.assert_close(netslim.load(Lit, tmp_path / "last.ckpt").state_dict(), weights)
