"""Sentence-transformers models, whose embedding is a pooling that transformers' own class leaves out."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from netslim.errors import NetslimError

_MODES = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}


class Embedder(nn.Module):
    """From a batch of tokens to one vector a sentence."""

    def __init__(self, encoder: nn.Module, mode: str, normalises: bool) -> None:
        super().__init__()
        self.encoder, self.mode, self.normalises = encoder, mode, normalises

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask, **types)[0]
        weights = attention_mask[..., None].to(states.dtype)
        pooled = (
            states[:, 0] if self.mode == "cls" else (states * weights).sum(1) / weights.sum(1).clamp(min=1)
        )
        return functional.normalize(pooled, dim=1) if self.normalises else pooled


def pooled(encoder: Any, name: str, find: Callable[[str], str | None]) -> nn.Module:
    """`encoder`, with the pooling that its repository lists, if any. `find` locates a file there."""

    def settings(file: str) -> Any:
        return json.loads(Path(path).read_bytes()) if (path := find(file)) else {}

    steps = {step["type"].rpartition(".")[2]: step["path"] for step in settings("modules.json")}
    if "Pooling" not in steps:
        return encoder
    pooling = settings(f"{steps['Pooling']}/config.json")
    modes = [_MODES.get(key, key) for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    modes = modes or [pooling.get("pooling_mode")]
    if modes not in (["mean"], ["cls"]) or steps.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise NetslimError(
            f"hf:{name} makes its embedding by {', '.join(steps)} with {modes}, and netslim has only mean "
            f"and first-token pooling. Load the bare encoder with architecture={type(encoder).__name__}."
        )
    model: Any = Embedder(encoder, modes[0], "Normalize" in steps)
    model.preprocessing = vars(encoder).pop("preprocessing")
    if length := settings("sentence_bert_config.json").get("max_seq_length"):
        model.preprocessing["max_length"] = length
    return model
