"""The scale of a network's input: finding it by a trial, and giving it ImageNet's."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from fastdet.graph.graph import Graph, GraphBuilder
from fastdet.graph.nodes import Convolution, Rescale, Window
from fastdet.graph.program import IMAGE
from fastdet.models.network import Forward, Network
from fastdet.models.rows.layouts import RowLayout

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BLOB_PIXELS = 40
# From 0 to 1, YOLOX-Nano's output changes a tenth as much as from 0 to 255. That of YOLOv5n,
# YOLOv8n, YOLO11n and a normalised YOLOX changes half as much or more.
_BLIND = 0.25
_FALSE_SCORE, _MANY_FALSE_ROWS = 0.25, 4


def blobs(shape: tuple[int, int, int], seed: int = 0) -> Tensor:
    """A picture [1, *shape] from 0 to 1, with smooth patches of colour and no object."""
    random, sides = torch.Generator().manual_seed(seed), [2 + x // _BLOB_PIXELS for x in shape[1:]]
    coarse = torch.rand(1, shape[0], *sides, generator=random, dtype=torch.float32, device="cpu")
    return functional.interpolate(coarse, shape[1:], mode="bilinear")


def takes_bytes(
    run: Callable[[Tensor], Tensor], layout: RowLayout, shape: tuple[int, int, int]
) -> bool | None:
    """Whether a network was trained on values up to 255, or None if a trial does not tell.

    If it was, pictures from 0 to 1 all look black to it. If not, it sees objects all over a picture
    from 0 to 255 that has none. `run` gives the table for a picture.
    """

    def change_and_rows(white: int) -> tuple[Tensor, Tensor]:
        first, second = (layout.rows(run(white * blobs(shape, seed)))[0] for seed in (0, 1))
        change = (first - second)[:, : 5 if layout.finished else None].abs().mean(1)
        return change.quantile(0.9), torch.cat([first, second])

    (dim_change, _), (change, rows) = change_and_rows(1), change_and_rows(255)
    scores = rows[:, 4] * rows[:, 5:].amax(1) if layout.has_objectness else rows[:, 4]
    if not (scores <= 2).all():  # Or NaN, after an overflow.
        return False
    if dim_change < _BLIND * change:
        return True
    return False if (scores > _FALSE_SCORE).sum() > _MANY_FALSE_ROWS else None


def normalised(network: Graph | Network) -> Graph | Network:
    """`network` for RGB from 0 to 1, which it first normalises by ImageNet's mean and deviation."""
    if not isinstance(network, Graph):
        return _Normalised(network)
    mean, deviation = (torch.tensor(x, device="cpu") for x in (_MEAN, _DEVIATION))
    builder, readers = GraphBuilder(network.input), network.readers[IMAGE]
    renumbered = {IMAGE: builder.add(Rescale(1.0, -mean), IMAGE)}
    # A first convolution takes the division into its weights. The mean must not reach its padding.
    first, sources = network.steps[readers[0]]
    steps = dict(network.steps)
    if isinstance(first, Convolution) and first.groups == len(readers) == len(sources) == 1:
        divided = replace(first, kernel=first.kernel / deviation.view(1, 3, 1, 1))
        steps[readers[0]] = steps[readers[0]]._replace(node=divided)
    else:
        division = Convolution(1 / deviation.view(3, 1, 1, 1), 0 * mean, Window(), 3)
        renumbered[IMAGE] = builder.add(division, renumbered[IMAGE])
    for index, (node, sources) in steps.items():
        renumbered[index] = builder.add(node, *(renumbered[x] for x in sources))
    gates = {renumbered[head]: renumbered[logits] for head, logits in network.gates.items()}
    return builder.graph([renumbered[x] for x in network.heads], gates)


@dataclass(frozen=True, repr=False)
class _Normalised:
    network: Network

    def prepare(self, device: torch.device, dtype: torch.dtype, triton: bool) -> Forward:
        forward = self.network.prepare(device, dtype, triton)
        mean, deviation = torch.tensor([_MEAN, _DEVIATION], device=device).view(2, 3, 1, 1)
        factor, offset = 1 / deviation, -mean / deviation

        def on_scaled(run: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
            return lambda x, *rest: run(offset.addcmul(x, factor).to(x.dtype), *rest)

        sparing = forward.run_for_conf and on_scaled(forward.run_for_conf)
        return forward._replace(run=on_scaled(forward.run), run_for_conf=sparing)
