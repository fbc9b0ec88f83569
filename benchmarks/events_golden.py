"""Compare Event-SSM with outputs and gradients of the authors' implementation, stored in an .npz file.

python benchmarks/events_golden.py event-ssm-golden.npz [--device cuda]
"""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from netslim.events import EventSSM, initial, recipe
from netslim.events.packing import Packed, sequences
from netslim.events.system import systems

TOLERANCE = 1e-4  # of each array's largest magnitude
SIZES = {"classes": 3, "channels": 12, "width": 6, "states": 8, "layers": 2, "stride": 3, "expansion": 2}
MAIN = {"pooling": "timepool", "head": "timepool", "clip_eigs": True}
CASES: list[tuple[str, dict[str, Any]]] = [
    *(("main", MAIN | {"discretization": kind}) for kind in ("zoh", "dirac", "async")),
    ("conj", {"norm": "batch", "conj_sym": True}),
    ("post", {"prenorm": False, "pooling": "last", "head": "last"}),
]


def stored(golden: Any, prefix: str, name: str) -> Tensor:
    """The array for one of our parameters."""
    if name.startswith("layers."):
        _, index, name = name.split(".", 2)
        prefix += "stage{}/layer{}/".format(*divmod(int(index), SIZES["layers"]))
    key = prefix + {"eigenvalues": "lambda", "norm.variance": "norm_var"}.get(name, name.replace(".", "_"))
    return torch.tensor(
        golden[key] if key in golden else np.stack([golden[key + "_re"], golden[key + "_im"]], -1)
    )


def compare(golden: Any, name: str, model: EventSSM, device: str) -> Iterator[tuple[str, Tensor, Any]]:
    model.load_state_dict({key: stored(golden, f"{name}/param/", key) for key in model.state_dict()})
    model.to(device).eval()
    times, channels, targets = (
        torch.tensor(golden[f"input/{key}"], device=device) for key in ("times_us", "channels", "targets")
    )
    inputs = torch.tensor([times.shape[1]] * len(times), device=device), times.flatten(), channels.flatten()
    case = f"{name}/{model.preset.discretization}/"
    tokens, gaps, starts = sequences(model.preset, *inputs)
    yield "tokens", tokens, golden["input/tokens"]
    yield "gaps", gaps / 1000, golden["input/gaps_ms"]

    first, packed, seen = model.layers[0], Packed(model.embedding, gaps, starts, tokens), []
    system = next(systems([first], len(times)))
    yield "first layer", first(packed, system).features, golden[case + "first_layer_output"]
    logits = model(*inputs)
    loss = torch.nn.functional.cross_entropy(logits, targets)
    yield "logits", logits, golden[case + "logits"]
    yield "loss", loss, golden[case + "loss"]
    if case + "grad/embedding" in golden:
        loss.backward()
        for key, parameter in model.named_parameters():
            yield f"gradient of {key}", parameter.grad, stored(golden, case + "grad/", key)

    # The operator's own output y is not kept. A gate held open adds y, and one held shut adds nothing.
    first.norm = first.norm if model.preset.prenorm else torch.nn.Identity()
    for bias in (1e4, -1e4):
        first.gate.bias.data.fill_(bias)
        seen.append(first(packed, system).features)
    yield "first operator", seen[0] - seen[1], golden[case + "first_ssm_output"]


def error(ours: Tensor, theirs: Any) -> float:
    theirs = np.asarray(theirs).ravel()
    return float(abs(ours.detach().cpu().numpy().ravel() - theirs).max() / abs(theirs).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    golden = np.load(options.file)
    factors = [recipe.schedule(0.1, step / 100) for step in golden["schedule/steps"]]
    groups = {
        "initial eigenvalues": {"block of 8": error(initial.hippo(8)[0], golden["init/lambda_block8"])},
        "schedule": {"factor": error(torch.tensor(factors), golden["schedule/factor"])},
    }
    for scan in ("parallel", "numba" if options.device == "cpu" else "triton"):
        for name, settings in CASES:
            model = EventSSM(gaps="after", scan=scan, **SIZES, **settings)
            results = compare(golden, name, model, options.device)
            title = f"{name}, {model.preset.discretization}, {scan}"
            groups[title] = {what: error(ours, theirs) for what, ours, theirs in results}
    for title, errors in groups.items():
        worst = max(errors, key=errors.__getitem__)
        print(f"{title:24} {len(errors):3} arrays, worst error {errors[worst]:.1e} ({worst})")
    if not all(value <= TOLERANCE for errors in groups.values() for value in errors.values()):
        raise SystemExit(f"Some errors are over {TOLERANCE}.")


if __name__ == "__main__":
    main()
