"""What commands print where the library's verb returns a model or a path."""

import dataclasses
from pathlib import Path
from typing import Any

from netslim.display import Record, Rows, size_text
from netslim.report.summary import Summary


@dataclasses.dataclass(repr=False)
class Facts(Record):
    facts: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return self.facts

    def rows(self) -> Rows:
        def cell(value: Any) -> str:
            text = f"{value:,}" if isinstance(value, int) else str(value)
            return text if len(text) <= 80 else f"{text[:76]} ..."

        flat = {**self.facts, **self.facts.get("preprocessing", {})}
        return [[name, cell(value)] for name, value in flat.items() if name != "preprocessing"]


@dataclasses.dataclass(repr=False)
class Exported(Record):
    """What to feed an exported file, from the record beside it."""

    path: Path
    written: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return {"path": str(self.path), **self.written}

    def rows(self) -> Rows:
        ports = {
            f"{side[:-1]} {port['name']!r}": f"{port['dtype']} {port['shape']}".replace("None", "any")
            for side in ("inputs", "outputs")
            for port in self.written.get(side, ())
        }
        # The record's layout is the model's. The file's own shows in its ports.
        rest = {key: value for key, value in self.written["preprocessing"].items() if key != "layout"}
        return Facts({"file": self.path, **ports, **rest}).rows()


@dataclasses.dataclass(repr=False)
class Change(Record):
    before: Summary
    after: Summary

    def rows(self) -> Rows:
        def cells(each: Summary) -> list[str]:
            zeros = f"{each.zero_weights / max(each.weights, 1):.0%}"
            sizes = map(size_text, (each.bytes, each.zipped_bytes))
            return [f"{each.parameters:,}", f"{each.macs:,}", zeros, *sizes]

        header = ["", "parameters", "MACs", "zero weights", "size", "zipped"]
        return [header, ["before", *cells(self.before)], ["after", *cells(self.after)]]

    def notes(self) -> list[str]:
        return self.after.notes()[1:]


@dataclasses.dataclass(repr=False)
class Written(Record):
    """A verb's record, and the file that holds its model."""

    record: Record
    path: Path

    @property
    def interrupted(self) -> bool:
        return getattr(self.record, "interrupted", False)

    def to_dict(self) -> dict[str, Any]:
        return self.record.to_dict() | {"path": str(self.path)}

    def rows(self) -> Rows:
        return self.record.rows()

    def notes(self) -> list[str]:
        return [*self.record.notes(), f"Wrote {self.path}"]
