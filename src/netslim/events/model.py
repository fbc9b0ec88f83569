"""Event-SSM (Schöne et al. 2024, arXiv:2404.18508): a classifier of raw event streams."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from netslim.calls import seeded
from netslim.data import Source
from netslim.data.events import class_count, open_events, sliced
from netslim.errors import NetslimError
from netslim.events import initial, presets, recipe, store
from netslim.events.layer import Layer
from netslim.events.packing import TIME_FLOOR_US, Packed, sequences
from netslim.events.presets import Preset
from netslim.events.scan import scan
from netslim.events.system import systems
from netslim.files import PathLike

NAME = "event-ssm"
_SHAPES = (
    "classes",
    "channels",
    "sensor",
    "width",
    "states",
    "stages",
    "layers",
    "expansion",
    "norm",
    "conj_sym",
)


class EventSSM(nn.Module):
    """Call it with a packed batch, `lengths`, `times` in microseconds and `channels`, to get logits.

    `preset` is a name, a YAML file or a `Preset`, and `settings` change any of its fields. With `data`,
    the classes, channels and sensor are that data's. `classes` is a count, or a list of the labels to
    learn, and the verbs then leave other samples out. `netslim.train` uses the preset's recipe.

        model = EventSSM(preset="shd", classes=10, dropout=0.1)
    """

    not_capturable = (
        "Event-SSM runs on its own scan kernels, so it has no graph to simplify, export, sweep or compress. "
        "Use prune or distill to shrink it, model.save to store it, and netslim.events.Stream to deploy it."
    )

    def __init__(self, preset: Preset | PathLike = "shd", *, data: Any = None, **settings: Any) -> None:
        super().__init__()
        picked = None
        if isinstance(settings.get("classes"), list | tuple | range):
            picked, settings["classes"] = list(settings["classes"]), len(settings["classes"])
            if data is None and not all(isinstance(label, int) for label in picked):
                raise NetslimError(f"classes={picked} needs data= to look names up in. Give it, or numbers.")
        record: dict[str, Any] = {"events": {"chosen": picked}} if picked else {}
        if data is not None:
            usual = presets.preset(preset, **settings)
            source = open_events(
                data, None, picked, "train", {}, {"channels": usual.channels, "sensor": usual.sensor}
            )
            record = source.preprocessing
            found = {key: record["events"][key] for key in ("channels", "sensor")}
            if "channels" in settings:
                del found["sensor"]
            settings = found | ({"classes": class_count(source)} if source.labelled else {}) | settings
        self.preset = chosen = presets.preset(preset, **settings)
        shape = {"channels": chosen.channels, "sensor": chosen.sensor and list(chosen.sensor)}
        self.preprocessing = record | {"events": record.get("events", {}) | shape}

        self.embedding = nn.Parameter(torch.randn(chosen.channels, chosen.width) * chosen.width**-0.5)
        self.layers: Any = nn.ModuleList()
        width = chosen.width
        for stage in range(chosen.stages):
            growth = chosen.expansion**stage
            for place in range(chosen.layers):
                stride = 1 if place else chosen.stride
                self.layers.append(
                    Layer(chosen, width, chosen.width * growth, chosen.states * growth, stride)
                )
                width = chosen.width * growth
        self.head = initial.dense(width, chosen.classes)

    def forward(self, lengths: Any, times: Any = None, channels: Any = None) -> Tensor:
        """The three may also come as one dict."""
        if isinstance(lengths, Mapping):
            lengths, times, channels = map(lengths.get, ("lengths", "times", "channels"))
        if self.embedding.element_size() < 4:
            raise NetslimError(
                f"Event-SSM's decays need more precision than {self.embedding.dtype}. Call float()."
            )
        with torch.autocast(self.embedding.device.type, enabled=False):
            sums, weights = self.gather(self.encode(*sequences(self.preset, lengths, times, channels)))
            return self.head(sums / weights)

    def encode(
        self, tokens: Tensor, gaps: Tensor, starts: Any, solvers: Sequence[Callable[..., Tensor]] = ()
    ) -> Packed:
        """The last layer's output. `solvers` replace `scan`, one for each layer."""
        packed = Packed(self.embedding, gaps.to(self.embedding.dtype), starts, tokens)
        # Up to the scan, the first layer depends on the token alone, so it works on the table's rows.
        if len(tokens) < len(self.embedding):
            packed = packed._replace(features=functional.embedding(tokens, self.embedding), rows=None)
        steps = systems(self.layers, len(starts) - 1), solvers or [scan] * len(self.layers)
        for layer, system, solve in zip(self.layers, *steps, strict=True):
            packed = layer(packed, system, solve)
        return packed

    def gather(self, final: Packed) -> tuple[Tensor, Tensor]:
        """Each sample's weighted sum of features and the sum of the weights; the head reads their ratio."""
        h = final.features
        starts = torch.from_numpy(final.starts).to(h.device, non_blocking=True)
        if self.preset.head == "last":
            return h[starts[1:] - 1], h.new_ones(len(starts) - 1, 1)
        weights = (
            final.gaps + TIME_FLOOR_US if self.preset.head == "timepool" else torch.ones_like(final.gaps)
        )
        positions = torch.arange(len(h), device=h.device)
        sums = functional.embedding_bag(positions, h, starts[:-1], mode="sum", per_sample_weights=weights)
        return sums, torch.segment_reduce(weights, "sum", offsets=starts, unsafe=True)[:, None]

    def training_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return recipe.defaults(self, self.preset, given)

    def training_data(self, source: Source) -> Source:
        return sliced(source, self.preset.slice_events) if self.preset.slice_events else source

    def save(self, path: PathLike) -> Path:
        """Write the settings and weights to a .safetensors file, which `netslim.load` reads back."""
        return store.write(path, self.state_dict(), self.preset, self.preprocessing)


def names_one(model: Any) -> bool:
    """Whether this is `event-ssm`, `event-ssm:PRESET` or a saved model's path."""
    return isinstance(model, str | os.PathLike) and (
        str(model).partition(":")[0] == NAME or store.is_saved(model)
    )


def from_name(name: PathLike, settings: Mapping[str, Any]) -> EventSSM:
    start, _, preset = os.fspath(name).partition(":")
    if start == NAME:
        return EventSSM(**{"preset": preset or "shd", **settings}).eval()
    return load(name, **settings)


def load(path: PathLike, **settings: Any) -> EventSSM:
    """A saved model, pruned or not, in eval mode. `settings` may change what the weights leave free."""
    weights, saved, preprocessing = store.read(Path(path).expanduser())
    preset = saved.replace(**settings)
    if fixed := [key for key in _SHAPES if getattr(preset, key) != getattr(saved, key)]:
        raise NetslimError(f"The weights in {path} fix {fixed[0]}. Leave it out, or build a new model.")
    with seeded(), store.reading(path):
        model = EventSSM(preset).to(weights["embedding"].dtype)
        for index, layer in enumerate(model.layers):
            layer.keep_states(torch.arange(len(weights[f"layers.{index}.log_step"])))
        model.load_state_dict(weights)
    model.preprocessing = preprocessing
    return model.eval()
