"""How to read the raw heads of an anchor-free network, which predicts one box for each cell."""

from dataclasses import dataclass
from operator import index
from typing import Literal, get_args

from fastdet_kernels.errors import FastdetError

AnchorFreeCoding = Literal["distances", "yolox"]
MOST_BINS = 64  # A Triton program holds all the bins of a side in registers.


@dataclass(frozen=True)
class AnchorFreeSpec:
    """A network's levels, and how a cell's values give its box.

    Attributes:
        strides: The side of a cell in input pixels, for each level.
        num_classes: The number of class logits in a cell.
        bins: The values for each side of a box. A distance is the softmax-weighted mean of 0 to
            `bins` - 1, or with one bin the value itself.
        coding: "distances" run from the cell's centre to the box's left, top, right and bottom,
            in cells. For "yolox", which has one bin, centre = (value + cell) × stride and
            size = exp(value) × stride.
    """

    strides: tuple[int, ...]
    num_classes: int
    bins: int = 16
    coding: AnchorFreeCoding = "distances"

    def __post_init__(self) -> None:
        try:  # Triton refuses NumPy scalars.
            strides = tuple(index(stride) for stride in self.strides)
            num_classes, bins = index(self.num_classes), index(self.bins)
        except TypeError:
            given = self.strides, self.num_classes, self.bins
            raise FastdetError(
                f"strides, num_classes and bins: expected integers, got {given}"
            ) from None
        if not strides or min(strides) < 1:
            raise FastdetError(f"strides: expected a positive one for each level, got {strides}")
        if num_classes < 1:
            raise FastdetError(f"num_classes: expected at least 1, got {num_classes}")
        if self.coding not in get_args(AnchorFreeCoding):
            raise FastdetError(f"coding: expected distances or yolox, got {self.coding!r}")
        if not 1 <= bins <= MOST_BINS:
            raise FastdetError(f"bins: expected 1 to {MOST_BINS}, got {bins}")
        if self.coding == "yolox" and bins != 1:
            raise FastdetError(f"bins: expected 1 for the yolox coding, got {bins}")
        object.__setattr__(self, "strides", strides)
        object.__setattr__(self, "num_classes", num_classes)
        object.__setattr__(self, "bins", bins)
