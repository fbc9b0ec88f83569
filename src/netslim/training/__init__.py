"""The one training loop, with its losses, metrics and checkpoints. It sees only modules and callables."""

from netslim.training.callbacks import Callback
from netslim.training.devices import pick_device
from netslim.training.distillation import distill
from netslim.training.history import Epoch, History, Score
from netslim.training.losses import as_logits
from netslim.training.ranks import is_writer
from netslim.training.recipe import Metric, Recipe
from netslim.training.scoring import evaluate, predict
from netslim.training.supervised import train
from netslim.training.teacher import Teacher

__all__ = [
    "Callback",
    "Epoch",
    "History",
    "Metric",
    "Recipe",
    "Score",
    "Teacher",
    "as_logits",
    "distill",
    "evaluate",
    "is_writer",
    "pick_device",
    "predict",
    "train",
]
