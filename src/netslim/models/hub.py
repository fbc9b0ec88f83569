"""Models of timm and Hugging Face, with the preprocessing and class names that they were published with."""

import contextlib
import copy
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from netslim.data import Preprocessing, tokenizer
from netslim.errors import NetslimError, brief, require
from netslim.models.embedder import pooled


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except NetslimError:
        raise
    except Exception as error:  # hub clients raise many kinds, from HTTP errors to KeyError
        raise NetslimError(
            f"Cannot load {name}: {brief(error)}. Check the name, its arguments and the network connection."
        ) from error


def from_timm(name: str, **arguments: Any) -> nn.Module:
    """`name` is one of timm's own, a hub repository or a folder."""
    timm = require("timm", "hub")
    source = "local-dir:" if Path(name).is_dir() else "hf-hub:" if "/" in name and ":" not in name else ""
    with _explained(f"timm:{name}"):
        model = timm.create_model(source + name, **{"pretrained": True} | arguments)
        config = timm.data.resolve_model_data_config(model)
    channels, *size = config["input_size"]
    side = arguments.get("img_size")
    record: Preprocessing = {
        "channels": channels,
        "size": size if side is None else [side, side] if isinstance(side, int) else list(side),
        "layout": "NCHW",
        "divisor": 255,
        "mean": list(config["mean"]),
        "std": list(config["std"]),
        "resize": "stretch" if config["crop_mode"] == "squash" else "crop",
        "crop": config["crop_pct"],
        "interpolation": config["interpolation"],
    }
    if arguments.get("in_chans", channels) != channels:
        means = {key: [sum(record[key]) / len(record[key])] for key in ("mean", "std")}
        record |= {"channels": arguments["in_chans"], **means}
    published = model.pretrained_cfg
    if published.get("num_classes") == model.num_classes:
        if published.get("label_names"):
            record["classes"] = list(published["label_names"])
        elif subset := timm.data.infer_imagenet_subset(model):
            info = timm.data.ImageNetInfo(subset)
            record |= {"classes": info.label_descriptions(), "class_ids": info.label_names()}
    model.preprocessing = record
    return model


def from_hub(name: str, architecture: str | None = None, **arguments: Any) -> nn.Module:
    """`name` is a repository or a folder. `architecture` names another transformers class to load."""
    transformers = require("transformers", "hub")
    with _explained(f"hf:{name}"):
        saved = json.loads(Path(transformers.utils.cached_file(name, "config.json")).read_bytes())
        if "architecture" in saved and "model_type" not in saved:
            return from_timm(name, **arguments)
        as_published = not architecture and "num_labels" not in arguments
        architecture = architecture or next(iter(saved.get("architectures") or ()), "AutoModel")
        if "num_labels" in arguments:  # a new head, for fine-tuning
            arguments["ignore_mismatched_sizes"] = True
            if "For" not in architecture or architecture.endswith(("LM", "PreTraining")):
                architecture = f"AutoModelFor{'Sequence' if 'vocab_size' in saved else 'Image'}Classification"
        if not hasattr(transformers, architecture):
            raise NetslimError(
                f"hf:{name} is a {architecture}, which transformers lacks, and no code is run from a hub. "
                "Load it in a function of your own, and name that as file.py:function."
            )
        with _without_bars(transformers):
            model = getattr(transformers, architecture).from_pretrained(
                name, trust_remote_code=False, **{"dtype": torch.float32} | arguments
            )
        if hasattr(model.config, "use_cache"):
            model.config.use_cache = False  # a cache is not a tensor, so no file could return it
        model.preprocessing = _inputs(transformers, name, model) | _classes(model.config)
        return pooled(model, name, functools.partial(_find, transformers, name)) if as_published else model


def _find(transformers: Any, name: str, file: str) -> str | None:
    return transformers.utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def with_preprocessing(model: Any) -> nn.Module:
    """For a model that transformers itself loaded: a shallow copy that knows its tokenizer and classes."""
    name = getattr(getattr(model, "config", None), "name_or_path", "")
    if hasattr(model, "preprocessing") or not hasattr(model, "main_input_name"):
        return model
    model = copy.copy(model)
    model.preprocessing = _classes(model.config)
    with contextlib.suppress(OSError, ValueError, NetslimError):  # its source may be gone or out of reach
        model.preprocessing |= _inputs(require("transformers", "hub"), name, model) if name else {}
    return model


@contextlib.contextmanager
def _without_bars(transformers: Any) -> Iterator[None]:
    """Transformers draws a bar as it loads weights, even into a log."""
    logging = transformers.utils.logging
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def _classes(config: Any) -> Preprocessing:
    names = [name for _, name in sorted((config.id2label or {}).items())]
    return {"classes": names} if names and names[0] != "LABEL_0" else {}


def _inputs(transformers: Any, name: str, model: Any) -> Preprocessing:
    def has(*files: str) -> bool:
        return any(_find(transformers, name, file) for file in files)

    if model.main_input_name == "input_ids" and has("tokenizer_config.json", "tokenizer.json", "vocab.txt"):
        place = str(Path(name).absolute()) if Path(name).is_dir() else name
        # RoBERTa's positions start at 2, so its tokenizer has the truer limit.
        limits = [getattr(model.config, "max_position_embeddings", None), tokenizer(place).model_max_length]
        length = min((limit for limit in limits if limit and 0 < limit < 10**8), default=512)
        return {"tokenizer": place, "max_length": length}
    if model.main_input_name == "pixel_values" and has("preprocessor_config.json"):
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        return {"channels": getattr(model.config, "num_channels", 3)} | _images(processor.to_dict())
    return {}


def _images(settings: dict[str, Any]) -> Preprocessing:
    def sides(size: Any) -> list[int]:
        return [size.get(key) or size["shortest_edge"] for key in ("height", "width")]

    normalises = settings.get("do_normalize")
    record: Preprocessing = {
        "layout": "NCHW",
        "divisor": round(1 / settings["rescale_factor"], 6) if settings.get("do_rescale") else 1,
        "mean": torch.tensor(settings["image_mean"] if normalises else 0.0, dtype=torch.float64)
        .view(-1)
        .tolist(),
        "std": torch.tensor(settings["image_std"] if normalises else 1.0, dtype=torch.float64)
        .view(-1)
        .tolist(),
    }
    if not settings.get("do_resize", True) or not settings.get("size"):
        return record
    scaled, keeps_aspect = sides(settings["size"]), not settings["size"].get("height")
    size, crop = scaled, 1.0
    if settings.get("do_center_crop"):
        size = sides(settings["crop_size"])
        crop = min(size[0] / scaled[0], 1.0)
    elif settings.get("crop_pct") and scaled[0] < 384:  # ConvNeXt's rule
        crop = settings["crop_pct"]
    else:
        keeps_aspect = False
    interpolation = Image.Resampling(int(settings.get("resample", 2))).name.lower()
    fitting = {"resize": "crop" if keeps_aspect else "stretch", "crop": crop, "interpolation": interpolation}
    return record | {"size": size} | fitting
