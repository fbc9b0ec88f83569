"""The one loop: epochs of steps, validation, the best weights, and stopping and resuming."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from netslim import display
from netslim.calls import evaluating, map_tensors
from netslim.errors import NetslimError
from netslim.training import checkpoint, randomness
from netslim.training.clock import Clock
from netslim.training.feed import Feed
from netslim.training.history import Epoch, History, Score
from netslim.training.ledger import Ledger
from netslim.training.objective import Objective
from netslim.training.optimizers import Schedule, follow_parameters, make_optimizer
from netslim.training.ranks import Ranks
from netslim.training.rates import Rates, default_rates
from netslim.training.replay import Replay, can_replay
from netslim.training.scoring import Tally, forward_of, score_of
from netslim.training.step import Step

_READ_EVERY = 32  # steps; reading a loss makes the host wait for the device


class Run:
    """The state of one run; all of it goes into the checkpoint."""

    def __init__(self, objective: Objective, context: Callable[[], Any], clock: Clock, ranks: Ranks) -> None:
        self.objective, self.clock, self.ranks = objective, clock, ranks
        self.model, self.recipe, self.device = objective.model, objective.recipe, objective.like.device
        model, recipe = self.model, self.recipe
        self.kept = self._weights()
        """The best epoch's weights; until there is one, the last that are known to be sound."""
        state = None
        if recipe.checkpoint is not None:
            self.identity = checkpoint.identity_of(recipe, objective.source, self.kept) | objective.identity()
            state = checkpoint.load(recipe.checkpoint, self.identity)
        self.rates = (
            Rates(*state["rates"])
            if state
            else ranks.gather(default_rates(model, objective.hesitates(), objective.urgency))[0]
        )
        strict = self.rates.new and objective.regularises
        if objective.smoothing is None:
            objective.smoothing = 0.1 if strict else 0.0
        if recipe.weight_decay is None and recipe.optimizer in ("adamw", "muon"):
            recipe = dataclasses.replace(recipe, weight_decay=0.1 if strict else 0.01)
        self.history = History(device=str(self.device), precision=objective.precision)
        self.feed = Feed(objective.source, model, recipe, ranks, objective.like)
        self.optimizer = make_optimizer(objective, self.rates, recipe)
        self.schedule = Schedule(self.optimizer, recipe)
        self.forward = forward_of(model, recipe.output, context)
        self.done, self.fraction = 0, 0.0  # steps of this epoch; share of the run
        self.ledger = Ledger(objective.task)
        self.best_merit, self.validation_seconds = -math.inf, 0.0
        self.random: dict[str, Any] | None = None
        self.step = Step(objective, self.optimizer, context, ranks)
        if state:
            with checkpoint.resuming(recipe.checkpoint):
                self._resume(state)
            if recipe.progress and ranks.rank == 0:
                display.say(f"Resuming from {recipe.checkpoint} after step {self.history.steps:,}.")
        follow_parameters(self.optimizer)
        self.update = (
            Replay(self.step, self.schedule) if can_replay(recipe, self.device, ranks) else self.step
        )
        self.saved_at = clock.elapsed()

    def finish(self) -> History:
        history, recipe = self.history, self.recipe
        try:
            with display.progress("Training", 1.0, recipe.progress and self.ranks.rank == 0) as self.show:
                while self.fraction < 1:
                    self._epoch()
        except KeyboardInterrupt:
            history.interrupted = True
            if recipe.on_interrupt == "raise":
                raise
        finally:
            if history.best_epoch is not None or not self._sound():
                self._fall_back()
        history.seconds = self.clock.elapsed()
        return history

    def _epoch(self) -> None:
        recipe, history, feed = self.recipe, self.history, self.feed
        number = len(history.epochs) + 1
        randomness.seed_all(randomness.derive(recipe.seed, number, self.ranks.rank, 1), self.device)
        batches = feed.epoch(number, self.done)
        if self.random is not None:
            randomness.set_random_state(self.random, self.device)
            self.random = None
        self.clock.start_steps()
        while self.done < feed.steps and self.fraction < 1:
            group = list(itertools.islice(batches, recipe.accumulate))
            if not group:
                raise NetslimError(
                    f"{feed.source.name} ended early in epoch {number}. Give data that can be read again."
                )
            self._update(group)
        self._read_losses()
        self._close_epoch(number)
        self._save()

    def _update(self, group: list[Any]) -> None:
        recipe, history = self.recipe, self.history
        examples = [self.objective.prepare(indices, *batch) for indices, batch in group]
        counts = [len(indices) for indices, _ in group]
        weights = [count * self.ranks.count / self.feed.samples_in(self.done) for count in counts]
        self.schedule.set(self.fraction)
        figures = self.update(examples, weights, self.fraction)
        self.schedule.advance()
        self.done, history.steps = self.done + 1, history.steps + 1
        for pair in zip(counts, figures, strict=True):
            self.ledger.add(history.steps, *pair)

        by_steps = history.steps / (recipe.epochs * self.feed.steps) if recipe.epochs else 0.0
        by_clock, overdue = self.clock.tick(self._reserve()), 0.0
        if recipe.checkpoint is not None:
            overdue = self.clock.elapsed() - self.saved_at - recipe.checkpoint_seconds
        if recipe.seconds or recipe.checkpoint is not None:
            by_clock, overdue = self.ranks.largest([by_clock, overdue], self.device)
        self.fraction = max(self.fraction, by_steps, by_clock)
        for callback in recipe.callbacks:
            callback.after_step(self.model, self.fraction)
        # Long steps that wait in the device's queue would overrun the clock.
        timed = recipe.seconds and (self.clock.step > 0.002 or self.ranks.count > 1)
        if self.device.type == "cpu" or timed or history.steps % _READ_EVERY == 0 or overdue > 0:
            self._read_losses()
        if overdue > 0 and self.done < self.feed.steps and self.fraction < 1:
            self._save()

    def _reserve(self) -> float:
        """Seconds to leave for the last validation. Before the first, a pass is taken as half a step."""
        if self.objective.validation is None or self.validation_seconds:
            return self.validation_seconds
        steps = len(self.objective.validation) / (self.feed.size * self.recipe.accumulate)
        return min(steps * self.clock.step / 2, (self.recipe.seconds or 0) / 2)

    def _read_losses(self) -> None:
        if (failed := -self.ranks.largest([-self.ledger.read()], self.device)[0]) < math.inf:
            self._diverged(int(failed), "The loss")
        self.show(self.fraction, f"epoch {len(self.history.epochs) + 1}, loss {self.ledger.latest:.3f}")

    def _diverged(self, step: int, what: str) -> None:
        self._fall_back()
        rate = max(float(group["lr"]) for group in self.optimizer.param_groups)
        cause = f"The likely cause is too high a rate ({rate:.2g}), so lower lr= or set clip="
        if step == 1:
            cause = "No weight had moved, so the data, the weights or the loss are at fault: check them"
        raise NetslimError(
            f"{what} became NaN or infinite at step {step}. {cause}. The model holds its last good weights."
        )

    def _close_epoch(self, number: int) -> None:
        if not self._sound():
            self._diverged(self.history.steps + 1, "A weight")
        self.ranks.align(self.model)
        held = self._validate()
        epoch = Epoch(number, self.clock.elapsed(), self.ledger.count().score(self.ranks), held)
        self.history.epochs.append(epoch)
        self.done, self.ledger.tally = 0, Tally()
        if held is None:
            return
        merit = _merit(held, self.recipe.metric)
        if self._outgrown():
            self.best_merit = -math.inf
        if merit >= self.best_merit and all(each.settled(self.fraction) for each in self.recipe.callbacks):
            self.kept, self.best_merit, self.history.best_epoch = self._weights(), merit, number

    def _validate(self) -> Score | None:
        if self.objective.validation is None:
            return None
        began = self.clock.elapsed()
        with evaluating(self.model):
            pairs = self.objective.held_out(self.forward, self.ranks)
            score = score_of(pairs, self.objective.validation_loss, self.recipe.metric, self.ranks)
        self.validation_seconds = self.clock.elapsed() - began
        return score

    def _sound(self) -> bool:
        return bool(torch.stack([p.detach().sum().isfinite() for p in self.step.parameters]).all())

    def _weights(self) -> dict[str, Any]:
        state = self.model.state_dict()
        state.update(map_tensors(lambda tensor: tensor.to("cpu", copy=True), dict(state)))
        return state

    def _outgrown(self) -> bool:
        """Whether a callback has added or removed tensors, such as masks, since the weights were kept."""
        return self.kept.keys() != self.model.state_dict().keys()

    def _fall_back(self) -> None:
        if self._outgrown():
            self.history.best_epoch = None
        else:
            self.model.load_state_dict(self.kept)

    def _parts(self) -> dict[str, Any]:
        """Everything with a state of its own."""
        callbacks = {f"callback {type(each).__name__}": each for each in self.recipe.callbacks}
        helpers = self.objective.helpers
        return {
            "model": self.model,
            "helpers": helpers,
            "optimizer": self.optimizer,
            "schedule": self.schedule,
        } | callbacks

    def _save(self) -> None:
        if self.recipe.checkpoint is None:
            return
        own = {
            "random": randomness.random_state(self.device),
            "tally": dataclasses.astuple(self.ledger.count()),
        }
        state = {name: part.state_dict() for name, part in self._parts().items()} | {
            "ranks": self.ranks.gather(own),
            "kept": self.kept if self.history.best_epoch else None,
            "rates": tuple(self.rates),
            "history": self.history.to_dict(),
            "place": (self.done, self.fraction, self.best_merit, self.clock.elapsed(), self.clock.setup),
        }
        if self.ranks.rank == 0:
            checkpoint.save(self.recipe.checkpoint, self.identity, state)
        self.saved_at = self.clock.elapsed()

    def _resume(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            if name in state:
                part.load_state_dict(state[name])
        self.done, self.fraction, self.best_merit, elapsed, self.clock.setup = state["place"]
        self.clock.resume(elapsed)
        self.kept = state["kept"] or self._weights()
        saved = state["history"]
        self.history.steps, self.history.best_epoch = saved["steps"], saved["best_epoch"]
        for epoch in saved["epochs"]:
            scores = {part: epoch[part] and Score(**epoch[part]) for part in ("train", "validation")}
            self.history.epochs.append(Epoch(**epoch | scores))
        if self.done and self.ranks.rank < len(state["ranks"]):
            own = state["ranks"][self.ranks.rank]
            self.random, self.ledger.tally = own["random"], Tally(*own["tally"])


def _merit(score: Score, metric: object) -> float:
    """Higher is better."""
    if metric == "loss" or (metric is None and score.top1 is None):
        return -score.loss if score.loss is not None else math.nan
    return score.top1 if score.metric is None else score.metric  # type: ignore[return-value]
