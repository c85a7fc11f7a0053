"""The convolutions of SSD300 and SSD512, by the names that their weights have here."""

from dataclasses import dataclass
from typing import NamedTuple


class ConvShape(NamedTuple):
    name: str
    inputs: int
    filters: int
    size: int = 3
    stride: int = 1
    padding: int = 1
    dilation: int = 1


class Pool(NamedTuple):
    size: int = 2
    stride: int = 2
    padding: int = 0
    ceil_mode: bool = False


Level = tuple[ConvShape | Pool, ...]
"""The layers from one level's features to the next level's."""


def _vgg_block(first: int, inputs: int, filters: int, count: int) -> Level:
    return tuple(
        ConvShape(f"vgg_{first + 2 * i}", filters if i else inputs, filters) for i in range(count)
    )


_TO_CONV4_3 = (
    *_vgg_block(0, 3, 64, 2), Pool(),
    *_vgg_block(5, 64, 128, 2), Pool(),
    *_vgg_block(10, 128, 256, 3), Pool(ceil_mode=True),
    *_vgg_block(17, 256, 512, 3),
)  # fmt: skip
_TO_CONV7 = (
    Pool(),
    *_vgg_block(24, 512, 512, 3),
    Pool(size=3, stride=1, padding=1),
    ConvShape("vgg_31", 512, 1024, padding=6, dilation=6),
    ConvShape("vgg_33", 1024, 1024, size=1, padding=0),
)
# The size, stride and padding of each extra pair's second convolution, by the number of levels.
_EXTRAS = {6: [(3, 2, 1)] * 2 + [(3, 1, 0)] * 2, 7: [(3, 2, 1)] * 4 + [(4, 1, 1)]}
INPUT_SIZES = {6: 300, 7: 512}


@dataclass(frozen=True)
class Architecture:
    priors_per_cell: tuple[int, ...]
    """The number of priors in a cell, for each of the 6 or 7 levels."""
    num_scores: int
    """The number of classes, counting the background."""

    def levels(self) -> list[Level]:
        levels, inputs = [_TO_CONV4_3, _TO_CONV7], 1024
        for pair, geometry in enumerate(_EXTRAS[len(self.priors_per_cell)]):
            middle = 128 if pair else 256
            squeeze = ConvShape(f"extras_{2 * pair}", inputs, middle, size=1, padding=0)
            levels.append(
                (squeeze, ConvShape(f"extras_{2 * pair + 1}", middle, 2 * middle, *geometry))
            )
            inputs = 2 * middle
        return levels

    def heads(self) -> list[tuple[ConvShape, ConvShape]]:
        """Each level's convolutions for locations and for logits."""
        widths = [conv.filters for *_, conv in self.levels() if isinstance(conv, ConvShape)]
        return [
            (
                ConvShape(f"boxes_{i}", width, 4 * n),
                ConvShape(f"classes_{i}", width, self.num_scores * n),
            )
            for i, (width, n) in enumerate(zip(widths, self.priors_per_cell, strict=True))
        ]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor of the weights, by its name."""
        shapes: dict[str, tuple[int, ...]] = {"l2_norm_weight": (512,)}
        for layers in (*self.levels(), *self.heads()):
            for conv in (layer for layer in layers if isinstance(layer, ConvShape)):
                shapes[f"{conv.name}_weight"] = conv.filters, conv.inputs, conv.size, conv.size
                shapes[f"{conv.name}_bias"] = (conv.filters,)
        return shapes

    def feature_maps(self, side: int) -> tuple[int, ...]:
        """Each level's width in cells, for an input that is `side` pixels wide."""
        sides = []
        for level in self.levels():
            for layer in level:
                if isinstance(layer, ConvShape):
                    spare = -layer.dilation * (layer.size - 1) - 1
                else:
                    spare = -layer.size + (layer.stride - 1) * layer.ceil_mode
                side = (side + 2 * layer.padding + spare) // layer.stride + 1
            sides.append(side)
        return tuple(sides)
