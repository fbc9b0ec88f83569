"""`compress`: from a trained network to the fastest verified file within an accuracy budget."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from netslim import graph, runtimes
from netslim.calls import Inputs, Output, seeded
from netslim.data import record_of
from netslim.errors import NetslimError
from netslim.files import PathLike, writable_folder
from netslim.pruning.selection import Layers, Selection
from netslim.runtimes.targets import record_path
from netslim.search import finalists, job
from netslim.search.bench import Bench
from netslim.search.contest import Contest
from netslim.search.deadline import Deadline, OutOfTime
from netslim.search.descent import descend
from netslim.search.folder import claimed, find_earlier
from netslim.search.result import LIMITS, Result
from netslim.search.rounds import Rounds
from netslim.search.squeeze import squeeze
from netslim.training import Metric, pick_device
from netslim.training.devices import Device

_WRITING_SECONDS = 3


def compress(
    model: nn.Module,
    data: Any,
    validation: Any = None,
    max_drop: float = 1.0,
    minutes: float = 10,
    target: str = "onnxruntime",
    objective: str = "latency",
    batch_size: int = 1,
    out: PathLike = "netslim-out",
    *,
    threads: int = 1,
    max_ms: float | None = None,
    max_bytes: int | None = None,
    max_ram: int | None = None,
    example: Inputs | None = None,
    resume: bool = True,
    metric: Metric | None = None,
    output: Output = None,
    ignore: Layers = None,
    transform: Callable[[Any], Any] | None = None,
    seed: int = 0,
    device: Device = None,
    progress: bool = True,
) -> Result:
    """Prune, distil and quantize `model`, and return the best file that loses at most `max_drop` points.

    Within a budget there is always an answer, at worst the original in float.
    Ctrl-C ends the search with the best so far.

    Args:
        data: To calibrate and train on. Without labels, the budget is on agreement with the original.
        validation: Data to measure the drop on, or the share of `data` to hold out for that.
        minutes: For the whole call.
        target: "onnxruntime", "openvino" or "litert", where every candidate is timed and scored.
        objective: "latency" or "size".
        batch_size, threads: Those of the deployment.
        max_ms, max_bytes, max_ram: Limits. With any, the answer is the most accurate file within them, and
            `max_drop` and `objective` do not apply. RAM is known for .tflite files only.
        example: Inputs of the deployment's size, such as a sentence of a usual length, to time files on.
        out: Gets the file, a trainable .pt2, a JSON record and the finalists. No finished result is replaced.
        resume: Go on from the answer that a run of the same job left in `out`.
        ignore: Layers to leave unpruned, by name or type.
        device: Where to train. Files are always timed on the CPU.

    Example:
        >>> result = netslim.compress(model, (images, labels), max_drop=0.5, minutes=2)
        >>> result.path, result.speedup
    """
    options = job.Options(
        max_drop,
        minutes,
        runtimes.runtime_for(target),
        objective,
        {
            name: limit
            for name, limit in zip(LIMITS, (max_ms, max_bytes, max_ram), strict=True)
            if limit is not None
        },
        batch_size,
        threads,
        metric,
        output,
        Selection.of(model, ignore=ignore),
        seed,
        progress,
    )
    writable_folder(Path(out).expanduser())
    # Long runs write their finalists and report in the few percent that they may overrun.
    seconds = 60 * minutes - max(min(_WRITING_SECONDS - 0.05 * 60 * minutes, 15 * minutes), 0)
    deadline, suffix = Deadline(seconds, progress), options.runtime.suffix
    with seeded(seed):
        model = graph.copy_of(model).float().requires_grad_().to(pick_device(device))
        parts = job.read(model, data, validation, transform, options)
        example = job.timed_on(model, parts.training, example, batch_size)
        identity = job.identity(model, parts, example, options)
        earlier = find_earlier(out, suffix, identity) if resume else None
        network = graph.capture(model, parts.training.example(2))
        exams = job.exams(network, parts, options, deadline, earlier.samples if earlier else None)
        described = {"identity": identity, "samples": sum(len(exam.source) for exam in exams)}
        with claimed(out, suffix, earlier, described) as folder:
            bench = Bench(network, parts.training, example, options, folder.scratch, deadline)
            contest, finished = Contest(bench, exams, folder), False
            resumed = contest.begin(earlier)
            with contextlib.suppress(KeyboardInterrupt):
                with contextlib.suppress(OutOfTime):
                    (squeeze if options.limits else descend)(Rounds(contest, resumed))
                deadline.reserve, finished = 0.0, True
                with contextlib.suppress(OutOfTime):
                    contest.enter_twin()
            return _finish(contest, parts, finished)


def _finish(contest: Contest, parts: job.Data, finished: bool) -> Result:
    best, bench, options, folder = contest.best, contest.bench, contest.options, contest.folder
    if not contest.answered:
        nearest = min(contest.candidates, key=options.excess)
        name = next(name for name, field in LIMITS.items() if field == options.tightest(nearest))
        raise NetslimError(
            f"No file met {name}={options.limits[name]:g}: the nearest had "
            f"{getattr(nearest, LIMITS[name]):g}. Raise the limit, or give more minutes."
        )
    contest.publish()  # Ctrl-C may have come in the middle
    if best.network is bench.dense.network:
        graph.save(best.network, bench.example, folder.trainable)
    kept = contest.finalists or [best]
    sources = {
        "training": parts.training,
        "selection": contest.selection.source,
        "confirmation": contest.confirmation.source,
    }
    result = Result(
        model=best.network.eval(),
        path=folder.path,
        trainable_path=folder.trainable,
        record_path=record_path(folder.path),
        before=bench.dense.candidate,
        after=best.candidate,
        metric=contest.confirmation.name,
        max_drop=options.max_drop,
        limits=options.limits,
        samples={use: len(source) for use, source in sources.items()},
        held_out_of_training=parts.shared,
        memorised=contest.confirmation.handicap > 0,
        target=options.runtime.name,
        objective=options.objective,
        batch_size=options.batch_size,
        threads=options.threads,
        cpu=runtimes.cpu_name(),
        preprocessing=record_of(best.network),
        candidates=contest.candidates,
        steps=_steps(contest),
        finalists=finalists.write(
            folder.path.with_suffix(".finalists"), kept, contest.candidates, bench.example, options.threads
        ),
        evidence=contest.evidence(),
        seconds=contest.deadline.elapsed(),
    )
    folder.close(result.to_dict(), finished)
    return result


def _steps(contest: Contest) -> dict[str, float]:
    """The measured gain, divided among the moves as predicted. Int8 gets what it gains on the original."""
    best, dense, cost = contest.best.candidate, contest.bench.dense.candidate, contest.options.cost
    steps = {}
    if best.precision == "int8":
        first = next(x for x in contest.candidates if x.precision == "int8") if best.moves else best
        floats = (x for x in contest.candidates if x.precision == "float" and x.moves == first.moves)
        steps["int8"] = cost(next(floats, dense)) / cost(first)
    rest, predicted = cost(dense) / cost(best) / steps.get("int8", 1), math.prod(best.moves.values())
    power = math.log(rest) / math.log(predicted) if predicted > 1 else 0
    return {kind: factor**power for kind, factor in best.moves.items()} | steps
