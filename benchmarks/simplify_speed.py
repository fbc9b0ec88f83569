"""Is a simplified model faster? Beside the masked one and torch-simplify's, eager and in ONNX Runtime.

python benchmarks/simplify_speed.py [NAME ...] [--threads 1] [--seconds 3]
python benchmarks/simplify_speed.py --cost      # simplify's own time and memory, by depth

NAME is a torchvision model; half of its filters are zeroed. The peer: pip install --no-deps torch-simplify
"""

import argparse
import contextlib
import copy
import resource
import tempfile
import time
from pathlib import Path

import torch
import torchvision
from masking import zero_half

import netslim
from netslim.graph.cost import count_parameters

EXAMPLE = torch.randn(1, 3, 224, 224)


@torch.no_grad()
def masked(name):
    torch.manual_seed(0)
    model = torchvision.models.get_model(name).eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.bias.normal_(0, 0.2), layer.running_mean.normal_(0, 0.2), layer.weight.uniform_(0.5, 1.5)
    return zero_half(model)


@torch.no_grad()
def peers(model):
    """torch-simplify's results, with and without its batch-norm folding, where they are right."""
    found = {}
    for title, fuse in (("torch-simplify", False), ("torch-simplify, folded", True)):
        with contextlib.suppress(Exception):
            from simplify import simplify

            simplify(result := copy.deepcopy(model), torch.zeros_like(EXAMPLE), fuse_bn=fuse)
            torch.testing.assert_close(result.eval()(EXAMPLE), model(EXAMPLE), rtol=1e-3, atol=1e-4)
            found[title] = result
    return found


def race(name, threads, seconds):
    model = masked(name)
    models = {
        "masked": model,
        "netslim": netslim.simplify(model, EXAMPLE),
        "netslim, folded": netslim.simplify(model, EXAMPLE, fold_norms=True),
        **peers(model),
    }
    print(f"\n{name}, eager; kept {count_parameters(models['netslim']) / count_parameters(model):.1%}")
    print(netslim.benchmark(models, EXAMPLE, threads=threads, seconds=seconds))
    with tempfile.TemporaryDirectory() as folder:
        files = {}
        for number, title in enumerate(title for title in models if title != "netslim, folded"):
            with contextlib.suppress(netslim.NetslimError):  # a peer's result that cannot be exported
                path = Path(folder, f"{number}.onnx")
                files[title] = netslim.export(models[title], EXAMPLE, path, dynamic=False, progress=False)
        print(f"{name}, ONNX Runtime\n{netslim.benchmark(files, EXAMPLE, threads=threads, seconds=seconds)}")


def cost():
    for name in ("resnet50", "resnet101", "resnet152"):
        model = masked(name)
        before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
        netslim.simplify(model, EXAMPLE)
        line = f"{name}: {time.perf_counter() - began:.1f} s"
        if name == "resnet50":  # the peak only ever rises, so it tells about the first model alone
            extra = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
            line += f", extra memory {extra / (4 * count_parameters(model)):.1f} times the weights"
        print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["resnet18", "resnet50", "densenet121", "mobilenet_v2"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--cost", action="store_true")
    args = parser.parse_args()
    if args.cost:
        return cost()
    for name in args.names:
        race(name, args.threads, args.seconds)


if __name__ == "__main__":
    main()
