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
from netslim.runtimes.runner import Arrays, Runner, leaves
from netslim.runtimes.silence import silenced
from netslim.runtimes.targets import open_file, runtime_of
from netslim.runtimes.verify import Agreement, agreement

_COMPARED = 64  # samples; each costs a float and an int8 pass
_COMPARED_BATCHES = 11  # large inputs come in small batches, and get half as many
_ROUGH = 0.05  # the relative error from which stray samples are looked for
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
    without_strays: Callable[[], Sequence[Inputs] | None] | None = None,
    rank_layers: Callable[[], list[str]] | None = None,
) -> Quantized:
    """Quantize `source`. If the result is far from float, two remedies are tried and kept where they help.

    `without_strays` gives calmer batches to calibrate on, and `rank_layers` the layers to leave in float.
    """
    runtime, original = runtime_of(source), open_file(source)
    arranged = [original.arrange(leaves(batch)) for batch in batches]
    compared = arranged[: min(max(_COMPARED // len(arranged[0][0]), 1), _COMPARED_BATCHES)]
    expected = [original.compute(arrays) for arrays in compared]
    notes = original.notes
    dynamic = bool(notes.get("dynamic_int8")) and not notes.get("ranges")
    if keep_float and runtime.full_integer:
        raise NetslimError(
            f"{path.name} is full-integer, so no layer can stay in float. "
            "Leave out keep_float, and fine-tune with QuantizationAware if accuracy falls."
        )

    def attempt(kept: Collection[str], data: Sequence[Arrays], draft: Path) -> Quantized:
        feeds = [feed for arrays in data for feed in original.feeds(arrays)]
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
        return Quantized("dynamic" if dynamic else "static", list(kept), measured(runner))

    def measured(runner: Runner) -> Agreement:
        # The format holds log-probabilities down to -16 only, where they have stopped mattering.
        floors = [-255 / 16 if (p.scale, p.zero_point) == (1 / 16, 127) else None for p in runner.outputs]
        wanted = ([x if f is None else x.clip(f) for x, f in zip(xs, floors, strict=True)] for xs in expected)
        return agreement(wanted, map(runner.compute, compared))

    def better(best: Quantized, kept: Collection[str], data: Sequence[Arrays]) -> Quantized:
        """A new attempt if it is clearly closer to float, which pays for clipped samples or float layers."""
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            trial = attempt(kept, data, Path(folder, path.name))
            if not trial.agreement.error < 0.8 * best.agreement.error:
                return best
            for file in Path(folder).iterdir():
                file.replace(path.with_name(file.name))
        return trial

    result, calibrating = attempt(keep_float, arranged, path), arranged
    if without_strays and not dynamic and result.agreement.error > _ROUGH and (calm := without_strays()):
        # The strays may be the samples that matter, so they all take part in the comparison.
        expected += map(original.compute, arranged[len(compared) :])
        compared = arranged
        first = dataclasses.replace(result, agreement=measured(open_file(path)))
        calmer = [original.arrange(leaves(batch)) for batch in calm]
        result = better(first, keep_float, calmer)
        calibrating = arranged if result is first else calmer
    ranked = rank_layers() if rank_layers and result.agreement.poor and not notes.get("ranges") else []
    count = 1
    while ranked and result.agreement.poor and count <= max(len(ranked) // 2, 1) and not runtime.full_integer:
        result = better(result, ranked[:count], calibrating)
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
