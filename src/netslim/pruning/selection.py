"""Which layers the user means by `include` and `ignore`."""

import dataclasses
import difflib
import fnmatch
from collections.abc import Iterable

from torch import nn

from netslim.errors import NetslimError

Selector = str | type | nn.Module
Layers = Selector | Iterable[Selector] | None
"""Names (with `*` wildcards), types, type names or modules. A module stands for everything inside it."""


@dataclasses.dataclass(frozen=True)
class Selection:
    """Answers `name in selection`. It holds names only, so it also fits copies and captured forms."""

    included: frozenset[str] | None = None
    ignored: frozenset[str] = frozenset()

    @classmethod
    def of(cls, model: nn.Module, include: Layers = None, ignore: Layers = None) -> "Selection":
        included = None if include is None else resolve(model, include, "include")
        return cls(included, resolve(model, ignore, "ignore"))

    def ignores(self, name: str) -> bool:
        return within(name, self.ignored)

    def __contains__(self, name: str) -> bool:
        return not self.ignores(name) and (self.included is None or within(name, self.included))


def within(name: str, roots: frozenset[str]) -> bool:
    parts = name.split(".")
    return any(".".join(parts[:depth]) in roots for depth in range(len(parts) + 1))


def resolve(model: nn.Module, layers: Layers, option: str) -> frozenset[str]:
    """The names of the modules that `layers` selects. A name that selects nothing is an error."""
    modules = dict(model.named_modules(remove_duplicate=False))
    single = isinstance(layers, str | type | nn.Module) or not isinstance(layers, Iterable | None)
    found: set[str] = set()
    for selector in [layers] if single else layers or ():  # type: ignore[union-attr]
        names = [name for name, module in modules.items() if _matches(selector, name, module)]
        if not names and not isinstance(selector, type):
            close = difflib.get_close_matches(str(selector), modules, n=3)
            remedy = f"Did you mean {' or '.join(close)}?" if close else "netslim.summary lists the layers."
            shown = repr(selector) if isinstance(selector, str) else f"this {type(selector).__name__}"
            raise NetslimError(f"{option}: {shown} is no layer of the model. {remedy}")
        found.update(names)
    return frozenset(found)


def _matches(selector: object, name: str, module: nn.Module) -> bool:
    if isinstance(selector, str):
        return fnmatch.fnmatchcase(name, selector) or selector == type(module).__name__
    return isinstance(module, selector) if isinstance(selector, type) else module is selector
