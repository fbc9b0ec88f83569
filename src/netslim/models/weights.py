"""Checkpoints as people save them, loaded into a model without running anything in the file."""

import json
import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from netslim import graph
from netslim.errors import NetslimError, brief
from netslim.files import PathLike, atomic
from netslim.stored import check_torch_archive, check_version, checksum

FORMAT, _KEY = 1, "netslim.weights"
SUFFIXES = (".pt", ".pth", ".th", ".ckpt", ".bin", ".safetensors", ".tar", ".pkl")
_NESTS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "module", "weights")
_PREFIXES = ("", "module.", "model.", "net.")


class _Inert:
    """Stands in for a setting that was saved beside the weights, and keeps nothing of it."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def _empty(*_: Any) -> dict[Any, Any]:
    return {}


# Training scripts save their options and scores too. These names are never imported: stand-ins take them.
_INERT = [
    "argparse.Namespace",
    "types.SimpleNamespace",
    "datetime.datetime",
    "typing.Any",
    *(f"builtins.{name}" for name in ("dict", "list", "int", "float")),
    *(f"pathlib{inner}.{system}Path" for inner in ("", "._local") for system in ("Posix", "Windows")),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"numpy.{name}" for name in ("dtype", "ndarray")),
    *(f"omegaconf.{name}" for name in ("dictconfig.DictConfig", "listconfig.ListConfig", "nodes.AnyNode")),
    *(f"omegaconf.base.{name}" for name in ("Metadata", "ContainerMetadata")),
]
_STAND_INS: list[Any] = [
    *((_Inert, name) for name in _INERT),
    (_empty, "collections.defaultdict"),
    (OrderedDict, "lightning.fabric.utilities.data.AttributeDict"),
    (OrderedDict, "lightning_fabric.utilities.data.AttributeDict"),
    (OrderedDict, "pytorch_lightning.utilities.parsing.AttributeDict"),
]


def load_weights(model: nn.Module, weights: PathLike) -> None:
    """Fill `model` from a state dict or safetensors file. Every tensor must fit, with none left over."""
    path = Path(weights).expanduser()
    wanted = model.state_dict()
    found = _unwrapped(_baked(_state_dict(_read(path), path), wanted), wanted, path)
    remedy = "Check that they are this model's, and its arguments, such as the number of classes."
    for key, tensor in found.items():
        if key in wanted and not nn.parameter.is_lazy(wanted[key]) and tensor.shape != wanted[key].shape:
            raise NetslimError(
                f"{path} does not fit the model: {key} is {tuple(tensor.shape)} in the file and "
                f"{tuple(wanted[key].shape)} in the model. {remedy}"
            )
        if tensor.is_floating_point() and tensor.isnan().any():
            raise NetslimError(
                f"{key} in {path} holds NaN: its training diverged. Use an earlier checkpoint."
            )
    missing, extra = model.load_state_dict(found, strict=False)
    # Safetensors files hold tied weights once.
    filled = {wanted[key].data_ptr() for key in found if key in wanted}
    missing = [key for key in missing if wanted[key].data_ptr() not in filled]
    for keys, problem in ((missing, "it lacks"), (extra, "the model has no place for")):
        if keys:
            more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
            raise NetslimError(f"{path} does not fit the model: {problem} {keys[0]}{more}. {remedy}")


def save_weights(model: nn.Module, path: Path) -> Path:
    """Write the state dict as a safetensors file, with masks and parametrizations baked in."""
    state = {
        key: tensor.cpu().contiguous().clone() for key, tensor in graph.copy_of(model).state_dict().items()
    }
    notes = json.dumps({"format": FORMAT, "crc32": tensor_checksum(state)})
    with atomic(path) as draft:
        draft.write_bytes(safetensors.torch.save(state, {"format": "pt", _KEY: notes}))
    return path


def tensor_checksum(state: Mapping[str, Tensor]) -> int:
    """Safetensors has no checksum of its own. The tensors must be contiguous, on the CPU."""
    return checksum(state[key].detach().view(-1).view(torch.uint8).numpy() for key in sorted(state))


def saved_arguments(weights: PathLike) -> dict[str, Any]:
    """The plain values among the constructor's arguments that Lightning keeps in a checkpoint."""
    saved = _read(Path(weights).expanduser())
    found = saved.get("hyper_parameters") if isinstance(saved, Mapping) else None
    return {
        name: value
        for name, value in (found.items() if isinstance(found, Mapping) else ())
        if not any(isinstance(leaf, _Inert) for leaf in pytree.tree_leaves(value))
    }


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    with safetensors.safe_open(path, "pt") as file:
        notes = json.loads((file.metadata() or {}).get(_KEY, "{}"))
    check_version(notes.get("format", FORMAT), FORMAT, path)
    state = safetensors.torch.load_file(path)
    if "crc32" in notes and notes["crc32"] != tensor_checksum(state):
        raise ValueError("its checksum is wrong")
    return state


def _read(path: Path) -> Any:
    if not path.is_file():
        raise NetslimError(f"There is no file of weights at {path}. Give a state dict or a safetensors file.")
    try:
        if path.suffix.lower() == ".safetensors":
            return _read_safetensors(path)
        check_torch_archive(path)
        with torch.serialization.safe_globals(_STAND_INS), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except NetslimError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        named = re.search(r"GLOBAL (\S+)", str(error))
        if named or "TorchScript" in str(error):
            raise NetslimError(
                f"{path} holds {f'a pickled {named[1]}' if named else 'TorchScript'}, and opening it could "
                "run code. If you trust it, load it yourself and use torch.save(model.state_dict(), path)."
            ) from error
        cause = (
            "it is not what torch.save writes" if isinstance(error, pickle.UnpicklingError) else brief(error)
        )
        raise NetslimError(
            f"Cannot read {path}: {cause.split('. ')[0]}. It may be damaged or cut off."
        ) from error


def _state_dict(saved: Any, path: Path) -> dict[str, Tensor]:
    while isinstance(saved, Mapping):
        nested = [key for key, value in saved.items() if isinstance(value, Mapping) and _has_tensors(value)]
        usual = [key for key in _NESTS if key in nested]
        if not usual and any(isinstance(value, Tensor) and value.dim() for value in saved.values()):
            # torch.compile leaves its wrapper's name in the keys, at any depth.
            tensors = ((str(key), value) for key, value in saved.items() if isinstance(value, Tensor))
            return {key.replace("_orig_mod.", ""): value for key, value in tensors}
        nested = usual[:1] or [key for key in nested if not re.search("optim|sched|scaler", str(key))]
        if len(nested) > 1:
            raise NetslimError(f"{path} holds several sets of weights: {nested}. Save the one to use alone.")
        saved = saved[nested[0]] if nested else None
    raise NetslimError(f"{path} holds no weights. Save them with torch.save(model.state_dict(), path).")


def _has_tensors(tree: Mapping[Any, Any]) -> bool:
    return any(isinstance(v, Tensor) or (isinstance(v, Mapping) and _has_tensors(v)) for v in tree.values())


def _baked(found: dict[str, Tensor], wanted: Mapping[str, Any]) -> dict[str, Tensor]:
    """Multiply in the masks of `torch.nn.utils.prune`, unless the model has them too."""
    if not any(key.endswith("_orig") for key in wanted):
        for stem in [key.removesuffix("_orig") for key in found if key.endswith("_orig")]:
            if f"{stem}_mask" in found:
                found[stem] = found.pop(f"{stem}_orig") * found.pop(f"{stem}_mask")
    return found


def _unwrapped(found: dict[str, Tensor], wanted: Mapping[str, Any], path: Path) -> dict[str, Tensor]:
    """Remove the prefix of a wrapper, such as DataParallel's `module.` or a Lightning module's attribute."""
    first = next(iter(wanted), "")
    endings = (key.removesuffix(first) for key in found if key.endswith(f".{first}"))
    fits = {prefix: sum(prefix + key in found for key in wanted) for prefix in (*_PREFIXES, *endings)}
    best = [prefix for prefix, count in fits.items() if count == max(fits.values())]
    if len(best) > 1 and best[0] not in _PREFIXES:
        raise NetslimError(f"{path} holds several sets of weights: {best}. Save the one to use alone.")
    return {key.removeprefix(best[0]): value for key, value in found.items() if key.startswith(best[0])}
