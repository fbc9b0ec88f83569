"""`compress`: from a trained network to the fastest verified file within an accuracy budget."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import nn

from netslim import graph, runtimes
from netslim.calls import Output, seeded
from netslim.data import record_of
from netslim.files import PathLike
from netslim.pruning.selection import Layers, Selection
from netslim.runtimes.targets import record_path
from netslim.search import job
from netslim.search.contest import Contest
from netslim.search.deadline import Deadline, OutOfTime
from netslim.search.descent import Descent
from netslim.search.folder import claimed
from netslim.search.result import Result
from netslim.training import Metric, pick_device
from netslim.training.devices import Device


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
    metric: Metric | None = None,
    output: Output = None,
    ignore: Layers = None,
    transform: Callable[[Any], Any] | None = None,
    seed: int = 0,
    device: Device = None,
    progress: bool = True,
) -> Result:
    """Prune, distil and quantize `model`, and return the best file that loses at most `max_drop` points.

    There is always an answer, at worst the original in float. Ctrl-C ends the search with the best so far.

    Args:
        data: To calibrate and train on. Without labels, the budget is on agreement with the original.
        validation: Data to measure the drop on, or the share of `data` to hold out for that.
        minutes: For the whole call.
        target: "onnxruntime", "openvino" or "litert", where every candidate is timed and scored.
        objective: "latency" or "size".
        batch_size, threads: Those of the deployment.
        out: Gets the file, a trainable .pt2 and a JSON record, under a name that no earlier result has.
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
        batch_size,
        threads,
        metric,
        output,
        Selection.of(model, ignore=ignore),
        seed,
        progress,
    )
    deadline = Deadline(60 * minutes)
    with seeded(seed):
        model = graph.copy_of(model).float().requires_grad_().to(pick_device(device))
        parts = job.read(model, data, validation, transform, options)
        began = deadline.elapsed()
        network = graph.capture(model, parts.training.example(2))
        deadline.reserve = 1.2 * (deadline.elapsed() - began)  # saving a .pt2 traces the network again
        exams = job.exams(network, parts.held_out, options, deadline)
        with claimed(out, options.runtime.suffix) as folder:
            contest = Contest(network, parts.training, exams, options, folder, deadline)
            try:
                with contextlib.suppress(OutOfTime, KeyboardInterrupt):
                    Descent(contest).run()
            finally:
                result = _finish(contest, parts)
    return result


def _finish(contest: Contest, parts: job.Data) -> Result:
    best, options, path = contest.best, contest.options, contest.folder.path
    graph.save(best.network, contest.example, path.with_suffix(".pt2"))
    sources = {
        "training": parts.training,
        "selection": contest.selection.source,
        "confirmation": contest.confirmation.source,
    }
    result = Result(
        model=best.network.eval(),
        path=path,
        trainable_path=path.with_suffix(".pt2"),
        record_path=record_path(path),
        before=contest.dense.candidate,
        after=best.candidate,
        metric=contest.confirmation.name,
        max_drop=options.max_drop,
        samples={use: len(source) for use, source in sources.items()},
        held_out_of_training=parts.shared,
        target=options.runtime.name,
        objective=options.objective,
        batch_size=options.batch_size,
        threads=options.threads,
        cpu=runtimes.cpu_name(),
        seconds=contest.deadline.elapsed(),
        preprocessing=record_of(best.network),
        candidates=contest.candidates,
        evidence=contest.evidence(),
    )
    contest.folder.publish(best.runner.path, result.to_dict())
    return result
