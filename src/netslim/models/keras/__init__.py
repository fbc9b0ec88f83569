"""Keras models, live or saved, translated into PyTorch layers without Keras or TensorFlow."""

import os
from pathlib import Path
from typing import Any

from netslim.calls import seeded
from netslim.errors import NetslimError, brief
from netslim.models.keras import reading
from netslim.models.keras.module import KerasModel
from netslim.models.keras.wiring import translate

__all__ = ["KERAS_SUFFIXES", "KerasModel", "is_keras", "load_keras"]

KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")


def is_keras(model: object) -> bool:
    """Whether this is a live Keras model, or the path of a saved one."""
    if isinstance(model, str | os.PathLike):
        return Path(model).suffix.lower() in KERAS_SUFFIXES
    return any(base.__module__.split(".")[0] in ("keras", "tf_keras") for base in type(model).__mro__)


def load_keras(model: Any) -> KerasModel:
    """A trainable copy of a Keras model, in eval mode, that takes the same channels-last inputs."""
    saved = isinstance(model, str | os.PathLike)
    place = os.fspath(model) if saved else f"Keras model {model.name!r}"
    try:
        described = reading.read_file(Path(model)) if saved else reading.read_live(model)
        with seeded():  # new layers draw weights before theirs are copied in
            return translate(described)
    except NetslimError as error:
        raise NetslimError(f"{place}: {error}") from error
    except Exception as error:  # HDF5 and a damaged configuration can raise anything
        raise NetslimError(
            f"{place} cannot be read as a Keras model ({type(error).__name__}: {brief(error)}). "
            'If it is cut off, copy it again; or save it anew with model.save("model.keras").'
        ) from error
