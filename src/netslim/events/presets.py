"""Every setting of an Event-SSM and of its training, as one typed record, and the named presets."""

import dataclasses
import difflib
import math
import numbers
import os
import types
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from netslim.display import Record, Rows
from netslim.errors import NetslimError, brief, require
from netslim.events.scan import Method
from netslim.files import PathLike


@dataclass(frozen=True, repr=False)
class Preset(Record):
    """The defaults are the SHD preset. docs/events.md describes each field."""

    classes: int = 20
    channels: int = 700
    sensor: tuple[int, int] | None = None  # a camera's width and height; channels is then 2 x their product
    gaps: Literal["before", "after"] = "before"

    width: int = 96
    states: int = 128
    block: int = 8
    stages: int = 2
    layers: int = 3
    stride: int = 8
    expansion: int = 1
    discretization: Literal["async", "zoh", "dirac"] = "async"
    pooling: Literal["avgpool", "timepool", "last"] = "avgpool"
    head: Literal["pool", "timepool", "last"] = "pool"
    norm: Literal["layer", "batch"] = "layer"
    prenorm: bool = True
    dropout: float = 0.23
    conj_sym: bool = False
    clip_eigs: bool = False
    step_min: float = 0.004
    step_max: float = 0.1
    time_scale: float = 1.0
    c_init: Literal["published", "lecun", "normal"] = "published"
    scan: Method = "auto"

    epochs: int = 30
    warmup_epochs: float = 3.0
    batch_size: int = 32
    accumulate: int = 1
    base_lr: float = 1.7e-5
    lr_ratio: float = 10.0
    weight_decay: float = 0.03

    drop: float = 0.1
    chunk: float = 0.02
    jitter: float = 0.55
    skew: float = 1.2
    time_jitter_us: float = 1.0
    noise: int = 35
    cutmix: float = 0.3
    shift: int = 0
    rotation: float = 0.0
    zoom: float = 1.0
    slice_events: int = 0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = _typed(field.name, getattr(self, field.name), field.type)
            object.__setattr__(self, field.name, value)
        if self.sensor:
            object.__setattr__(self, "channels", 2 * math.prod(self.sensor))
        for names, holds, rule in _RULES:
            for name in names.split():
                if not holds(getattr(self, name), self):
                    raise NetslimError(f"Event-SSM setting {name}={getattr(self, name)} must be {rule}.")

    @property
    def window(self) -> int:
        """How many events make one position of the last stage."""
        return self.stride**self.stages

    def replace(self, /, **changes: Any) -> "Preset":
        """A copy with these settings changed. A misspelt key is an error."""
        names = [field.name for field in dataclasses.fields(self)]
        for key in changes:
            if key not in names:
                close = difflib.get_close_matches(key, names, 1)
                remedy = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(names)}."
                raise NetslimError(f"Event-SSM has no setting {key!r}. {remedy}")
        if changes.get("channels", self.channels) != self.channels:
            changes.setdefault("sensor", None)
        return dataclasses.replace(self, **changes)

    def rows(self) -> Rows:
        return [("Setting", "Value"), *((key, str(value)) for key, value in self.to_dict().items())]


_RULES: list[tuple[str, Any, str]] = [
    (
        "classes channels width states block stages layers stride expansion epochs batch_size accumulate "
        "step_min time_scale base_lr lr_ratio",
        lambda value, _: value > 0,
        "above 0",
    ),
    (
        "warmup_epochs weight_decay jitter time_jitter_us noise shift rotation slice_events",
        lambda value, _: value >= 0,
        "0 or more",
    ),
    ("dropout drop chunk", lambda value, _: 0 <= value < 1, "at least 0 and below 1"),
    ("cutmix", lambda value, _: 0 <= value <= 1, "a probability, from 0 to 1"),
    ("skew zoom", lambda value, _: value >= 1, "1 or more; 1 turns it off"),
    ("sensor", lambda value, _: value is None or min(value) > 0, "a width and a height above 0"),
    ("step_max", lambda value, preset: value >= preset.step_min, "at least step_min"),
    ("states", lambda value, preset: value % preset.block == 0, "a multiple of block"),
    ("block", lambda value, preset: not (preset.conj_sym and value % 2), "even with conj_sym"),
]


def _typed(name: str, value: Any, kind: Any) -> Any:
    def whole(number: Any) -> bool:
        return isinstance(number, numbers.Integral) and not isinstance(number, bool)

    if get_origin(kind) is Literal:
        fits, wanted = value in get_args(kind), f"one of {', '.join(get_args(kind))}"
    elif isinstance(kind, types.UnionType):
        pair = isinstance(value, list | tuple) and len(value) == 2 and all(map(whole, value))
        fits, wanted = pair or value is None, "[width, height]"
        value = tuple(map(int, value)) if pair else value
    elif kind is bool:
        fits, wanted = isinstance(value, bool), "true or false"
    else:
        real = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
        fits, wanted = (whole(value), "a whole number") if kind is int else (real, "a number")
        value = kind(value) if fits else value
    if not fits:
        raise NetslimError(f"Event-SSM setting {name}={value!r} must be {wanted}.")
    return value


_TIMEPOOL: dict[str, Any] = {"pooling": "timepool", "head": "timepool"}
_PLAIN: dict[str, Any] = {"drop": 0, "chunk": 0, "jitter": 0, "skew": 1, "time_jitter_us": 0, "noise": 0}
_SSC = Preset(
    classes=35, block=16, expansion=2, norm="batch", conj_sym=True, step_min=0.0015, epochs=200,
    warmup_epochs=20, batch_size=64, base_lr=5e-6, lr_ratio=5, weight_decay=0.05, jitter=1.0, skew=1.05,
    time_jitter_us=3, noise=100,
)  # fmt: skip

# The first five are those of Schöne et al. 2024 (arXiv:2404.18508) and their tutorial.
PRESETS: Mapping[str, Preset] = types.MappingProxyType({
    "tutorial": Preset(
        classes=2, width=16, states=16, stages=1, layers=6, stride=32, dropout=0.1, epochs=5, warmup_epochs=1,
        batch_size=16, base_lr=5e-5, weight_decay=0.01, cutmix=0, **_TIMEPOOL, **_PLAIN,
    ),
    "shd": Preset(),
    "ssc": _SSC,
    "ssc-small": _SSC.replace(
        width=64, states=64, block=8, stages=1, layers=6, expansion=1, dropout=0.27, step_min=0.002,
        **_TIMEPOOL,
    ),
    "dvs-gesture": Preset(
        classes=11, sensor=(128, 128), width=128, block=16, stride=16, expansion=2, dropout=0.25,
        clip_eigs=True, step_min=0.001, epochs=100, warmup_epochs=10, batch_size=16, accumulate=4,
        base_lr=1.2e-5, lr_ratio=6, weight_decay=0.02, drop=0.05, jitter=0.3**0.5, skew=1.12,
        time_jitter_us=5, noise=0, cutmix=0.4, shift=32, rotation=10, zoom=1.2, slice_events=65_536,
        **_TIMEPOOL,
    ),
    "nmnist": Preset(
        classes=10, sensor=(34, 34), width=32, states=32, layers=2, dropout=0.1, epochs=10, warmup_epochs=1,
        batch_size=16, base_lr=5e-5, time_jitter_us=5, noise=0, cutmix=0, shift=2, rotation=10, zoom=1.1,
    ),
})  # fmt: skip


def preset(base: Preset | PathLike = "shd", /, **changes: Any) -> Preset:
    """A preset by name, from a YAML file of settings, or as given; with `changes` applied.

    In a file, the key `preset` names the preset that it changes (by default "shd").
    """
    if isinstance(base, Preset):
        return base.replace(**changes)
    name = os.fspath(base)
    if not name.lower().endswith((".yaml", ".yml")):
        return _named(name).replace(**changes)
    try:
        settings = _yaml(Path(name).read_bytes()) or {}
        if not isinstance(settings, dict):
            raise NetslimError("it holds no settings. Write one `key: value` on each line.")
        start = _named(str(settings.pop("preset", "shd")))
        start = start.replace(**{str(key): _number(value) for key, value in settings.items()})
    except (OSError, NetslimError) as error:
        raise NetslimError(f"{name}: {error}") from error
    return start.replace(**changes)


def _named(name: str) -> Preset:
    key = name.lower().replace("_", "-").replace(" ", "-")
    key = "dvs-gesture" if key == "dvs" else key
    if key not in PRESETS:
        raise NetslimError(f"There is no preset {name!r}. Choose from {', '.join(PRESETS)}, or a .yaml file.")
    return PRESETS[key]


def _yaml(text: str | bytes) -> Any:
    yaml = require("yaml", "events")
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise NetslimError(f"The settings are not valid YAML ({brief(error)}). Check the syntax.") from error


def _number(value: Any) -> Any:
    """YAML 1.1 takes 5e-5 for text, because it has no decimal point."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value
