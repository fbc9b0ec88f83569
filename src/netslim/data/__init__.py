"""Readers, and the one batch source that they all become."""

from netslim.data.collate import tokenizer
from netslim.data.intake import as_source, own_validation
from netslim.data.probe import record_of, remember
from netslim.data.source import Batch, Indices, Preprocessing, Source
from netslim.data.validate import check

__all__ = [
    "Batch",
    "Indices",
    "Preprocessing",
    "Source",
    "as_source",
    "check",
    "own_validation",
    "record_of",
    "remember",
    "tokenizer",
]
