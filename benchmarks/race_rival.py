"""What a skilled user assembles: Torch-Pruning, fine-tuning on labels and the runtime's int8."""

import contextlib
import copy
import time

import torch_pruning as tp
from torch import nn

import netslim
from netslim.calls import batch_size
from netslim.search.exam import Exam
from netslim.training import predict

RATIOS = 3


def torch_pruned(model, example, ratio, round_to=None):
    """A copy pruned by group L2 magnitude, on the layers where Torch-Pruning's results stay valid."""
    small = copy.deepcopy(model).eval()
    layers, options = dict(small.named_modules()), {}
    ignored = [[layer for layer in layers.values() if isinstance(layer, nn.Linear)][-1]]
    if attentions := [layer for layer in layers.values() if hasattr(layer, "q_lin")]:
        ignored = [m for name, m in layers.items() if name.endswith(("out_lin", "lin2", "classifier"))]
        heads = {each: a.n_heads for a in attentions for each in (a.q_lin, a.k_lin, a.v_lin)}
        options = {"num_heads": heads, "prune_num_heads": True, "prune_head_dims": False}
        options |= {"head_pruning_ratio": ratio, "output_transform": lambda out: out.logits}
    elif any(getattr(layer, "added", 0) for layer in layers.values()):  # it cannot follow padded shortcuts
        ignored += [m for name, m in layers.items() if name == "conv1" or name.endswith("conv2")]
    importance = tp.importance.GroupMagnitudeImportance(p=2)
    tp.pruner.BasePruner(
        small, example, importance, pruning_ratio=ratio, ignored_layers=ignored, round_to=round_to, **options
    ).step()
    return small


def rival(task, out):
    """The fastest file within the budget, and a line for each file tried.

    It has the margin of `compress`, and all the validation samples to confirm on.
    """
    end, size = time.monotonic() + 60 * task.minutes, batch_size(task.example)
    best = netslim.export(task.model, task.example, out / "dense-float.onnx", batch_size=size)
    exam, log = Exam(task.validation, predict(netslim.load(best), task.validation), None), []

    def holds(model, name):
        """Whether the faster form, or else the slower, is within the budget."""
        nonlocal best
        files = {"best": best}
        for form, int8 in {"float": None, "int8": task.train}.items():
            path = out / f"{name}-{form}.onnx"
            with contextlib.suppress(netslim.NetslimError):  # int8 that collapses is refused
                files[form] = (
                    path if path == best else netslim.export(model, task.example, path, int8, batch_size=size)
                )
        times = netslim.benchmark(files, task.example, seconds=1)
        for form in sorted(files.keys() - {"best"}, key=lambda form: times[form].ms):
            if files[form] == best:
                break
            mark = exam.mark(predict(netslim.load(files[form]), task.validation, batch_size=size))
            log.append(
                f"{name} {form}: {times[form].ms:.3g} ms, drop {mark.drop:.2f}, bound {mark.bound:.2f}"
            )
            print(log[-1], flush=True)
            if mark.bound <= task.max_drop:
                best = files[form] if times[form].ms < times["best"].ms else best
                return True
            if mark.drop > 2 * task.max_drop:  # too far for the other form to mend
                break
        return False

    began = time.monotonic()
    holds(task.model, "dense")
    judging, low, high = time.monotonic() - began, 0.0, 1.0
    for left in range(RATIOS, 0, -1):
        ratio = (low + high) / 2
        small = torch_pruned(task.model, task.train.example(2), ratio, round_to=8)
        seconds = max((end - time.monotonic()) / left - judging, 1)
        netslim.train(small, task.train, seconds=seconds, augment=task.augment, progress=False)
        began = time.monotonic()
        low, high = (ratio, high) if holds(small.eval(), f"pruned-{100 * ratio:.0f}") else (low, ratio)
        judging = time.monotonic() - began
    return best, log
