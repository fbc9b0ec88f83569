"""The masked models that the simplify benchmarks share."""

import importlib.util
import sys

import torch
from torch import nn


def reference_models(folder):
    """`name -> () -> (model, args)`, from the ZOO of zoo.py and the CASES of cases.py in `folder`."""
    found = {}
    for file, table in (("zoo", "ZOO"), ("cases", "CASES")):
        spec = importlib.util.spec_from_file_location(file, folder / f"{file}.py")
        sys.modules[file] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        found |= getattr(module, table)
    return found


@torch.no_grad()
def zero_half(model, seed=0):
    """Zero a random half of the filters of every layer but the head. Biases and norms stay as they are."""
    kinds = nn.Linear | nn.modules.conv._ConvNd
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, kinds) or hasattr(layer, "nf")
    }
    heads = [name for name in layers if name.startswith("head")] or list(layers)[-1:]
    generator = torch.Generator().manual_seed(seed)
    for name, layer in layers.items():
        if name not in heads and not hasattr(layer, "weight_mask"):
            turned = getattr(layer, "transposed", False) or hasattr(layer, "nf")  # nf: GPT-2's linear layers
            weight = layer.weight.transpose(0, 1) if turned else layer.weight
            weight[torch.randperm(len(weight), generator=generator)[: len(weight) // 2]] = 0
    return model
