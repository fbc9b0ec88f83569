"""Which precisions are worth exporting a network in, learnt from the files so far."""

from collections.abc import Mapping

from netslim.search.result import Precision

PRECISIONS: tuple[Precision, ...] = ("float", "int8")

_HOPELESS = 1.5  # times the other precision's cost


def other_than(precision: Precision | None) -> list[Precision]:
    return [each for each in PRECISIONS if each != precision]


class Precisions:
    def __init__(self) -> None:
        self.planned: Precision = "float"
        """The one that has been better lately, whose costs the search lowers."""
        self.skipped: Precision | None = None
        """One that is too far behind to be exported again."""
        self.careful = False
        """Whether int8 files leave their most sensitive layers in float."""

    def compare(self, costs: Mapping[Precision, float], slow: bool) -> None:
        """Plan for the cheaper form of one network. If exports are `slow`, give up on one far behind."""
        if self.careful:  # accuracy has decided
            return
        self.planned = min(costs, key=costs.__getitem__)
        if slow and max(costs.values()) > _HOPELESS * costs[self.planned]:
            (self.skipped,) = other_than(self.planned)

    def distrust_int8(self) -> None:
        self.planned, self.skipped, self.careful = "float", None, True
