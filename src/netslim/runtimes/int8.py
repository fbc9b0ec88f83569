"""From a float file to an int8 file that still agrees with it."""

import dataclasses
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from netslim.calls import Inputs, tensors
from netslim.data import Source
from netslim.errors import NetslimError, brief
from netslim.files import raise_if_full
from netslim.runtimes.calibration import Recipe
from netslim.runtimes.runner import leaves
from netslim.runtimes.silence import silenced
from netslim.runtimes.targets import open_file, runtime_of
from netslim.runtimes.verify import Agreement, agreement

_COMPARED = 64  # samples; each costs a float and an int8 pass
_COMPARED_BATCHES = 11  # large inputs come in small batches, and get half as many
_VALUES_PER_BATCH = 2**19  # of the input; calibration holds all of a batch's activations at once


@dataclasses.dataclass(frozen=True)
class Quantized:
    form: str
    kept_float: list[str]
    agreement: Agreement


def calibration_batches(source: Source, samples: int) -> list[Inputs]:
    if samples < 1:
        raise NetslimError(f"samples={samples} leaves nothing to calibrate on. Give about 100.")
    size = _VALUES_PER_BATCH // max(sum(x.numel() for x in tensors(source.example(1))), 1)
    batches = [batch.inputs for batch in source.sample(samples).batches(min(max(size, 1), 32))]
    if not all(x.isfinite().all() for x in tensors(batches)):
        raise NetslimError(f"{source.name} holds NaN or infinity. Remove those samples before calibrating.")
    return batches


def to_int8(
    source: Path,
    path: Path,
    batches: Sequence[Inputs],
    keep_float: Collection[str] = (),
    rank_layers: Callable[[], list[str]] | None = None,
) -> Quantized:
    """Quantize `source`. If the result is poor, `rank_layers` tells which layers to leave in float first."""
    runtime, original = runtime_of(source), open_file(source)
    arranged = [original.arrange(leaves(batch)) for batch in batches]
    feeds = [feed for arrays in arranged for feed in original.feeds(arrays)]
    compared = arranged[: min(max(_COMPARED // len(arranged[0][0]), 1), _COMPARED_BATCHES)]
    expected = [original.compute(arrays) for arrays in compared]
    notes = original.notes
    dynamic = bool(notes.get("dynamic_int8")) and not notes.get("ranges")
    if keep_float and runtime.full_integer:
        raise NetslimError(
            f"{path.name} is full-integer, so no layer can stay in float. "
            "Leave out keep_float, and fine-tune with QuantizationAware if accuracy falls."
        )

    def attempt(kept: Collection[str], draft: Path) -> Quantized:
        try:
            with silenced():
                runtime.backend.quantize(source, draft, Recipe(feeds, kept, notes.get("ranges", {}), dynamic))
            runner = open_file(draft)
        except Exception as error:  # quantizers raise anything
            raise_if_full(error, draft)
            if isinstance(error, NetslimError):
                raise
            raise NetslimError(
                f"{path.name} was not written: {runtime.name} cannot quantize the model: {brief(error)}. "
                "Export it in float, or choose another format."
            ) from error
        # The format holds log-probabilities down to -16 only, where they have stopped mattering.
        floors = [-255 / 16 if (p.scale, p.zero_point) == (1 / 16, 127) else None for p in runner.outputs]
        wanted = ([x if f is None else x.clip(f) for x, f in zip(xs, floors, strict=True)] for xs in expected)
        return Quantized(
            "dynamic" if dynamic else "static", list(kept), agreement(wanted, map(runner.compute, compared))
        )

    result = attempt(keep_float, path)
    ranked = rank_layers() if rank_layers and result.agreement.poor and not notes.get("ranges") else []
    count = 1
    while ranked and result.agreement.poor and count <= max(len(ranked) // 2, 1) and not runtime.full_integer:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            trial = attempt(ranked[:count], Path(folder, path.name))
            if trial.agreement.error < 0.8 * result.agreement.error:  # worth the time that float layers cost
                result = trial
                for file in Path(folder).iterdir():
                    file.replace(path.with_name(file.name))
        count *= 2
    refuse_collapse(path, result.agreement, ranked)
    return result


def refuse_collapse(path: Path, found: Agreement, ranked: Sequence[str] = ()) -> None:
    if found.collapsed:
        place = f" The most sensitive layer is {ranked[0]}." if ranked else ""
        raise NetslimError(
            f"{path.name} was not written: int8 no longer agrees with float ({found}).{place} Check that the "
            "data is what the model expects, fine-tune with QuantizationAware, or export in float."
        )
