"""Which weights go, and the repair of those that stay. Shapes change only through `graph.shrink`."""

from netslim.pruning.choose import Choice, Cost, choose
from netslim.pruning.drawing import draw_mask
from netslim.pruning.masks import load_masked, make_permanent, masks_of, reattach
from netslim.pruning.penalties import GroupLasso, L1Penalty
from netslim.pruning.repair import apply
from netslim.pruning.schedules import SparsitySchedule
from netslim.pruning.selection import Selection
from netslim.pruning.sparse import SIZE_NOT_TIME
from netslim.pruning.survey import Survey, survey
from netslim.pruning.verb import Pruner, prune

__all__ = [
    "SIZE_NOT_TIME",
    "Choice",
    "Cost",
    "GroupLasso",
    "L1Penalty",
    "Pruner",
    "Selection",
    "SparsitySchedule",
    "Survey",
    "apply",
    "choose",
    "draw_mask",
    "load_masked",
    "make_permanent",
    "masks_of",
    "prune",
    "reattach",
    "survey",
]
