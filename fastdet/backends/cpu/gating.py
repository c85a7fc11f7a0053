"""Passes that compute a head only at the cells where a score can pass. Detections do not change."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from fastdet.backends.cpu.passes import MARKS, Buffer, Pass, Place, cells_of, copying
from fastdet.backends.cpu.weights import packed_filters, per_channel
from fastdet.graph.nodes import Convolution, Window
from fastdet_kernels.cpu.codegen.vectors import WIDTH, whole_vectors
from fastdet_kernels.cpu.network.bands import Kind, Windows

_NO_OBJECT = {"linear": -100.0, "logistic": 0.0}  # A head's objectness, by its activation.
_FEWEST_GATED_FILTERS = 3 * WIDTH + 1  # Objectness alone costs as much as two vectors of filters.


def gated_by_scores(branch: Sequence[Pass], logits: Place) -> list[Pass]:
    """A branch's passes, after those that mark the windows which each has to compute.

    `branch` lists the convolutions that serve nothing but one head, from the last to the first.
    """
    windows, marking, marked = cells_of(logits), [_mark_passing(logits)], list[Pass]()
    for conv in branch:
        marks = marking[-1].target
        if conv.block > 1 or windows != cells_of(conv.target):
            read, own = windows._replace(rows=conv.windows.rows), _marks(conv.windows)
            marking.append(Pass(Kind.MARK_INPUTS, marks, own, read, grain=conv.block))
        marked.insert(0, replace(conv, marks=marking[-1].target))
        windows = conv.windows
    return [*marking, *marked]


def gated_by_objectness(conv: Convolution, head: Pass, first: int, step: int) -> list[Pass]:
    """Passes for a head's objectness alone, and then for the whole head where that passes.

    The head's other cells get an objectness of nothing. `first` and `step` locate its channels.
    """
    is_plain = conv.window == Window() and head.is_dense and not head.residual
    if not is_plain or len(conv.bias) < _FEWEST_GATED_FILTERS or conv.activation not in _NO_OBJECT:
        return [head]
    channels, cells = range(first, len(conv.bias), step), head.windows
    logits = Place(
        Buffer(cells.rows, cells.columns, whole_vectors(len(channels))), 0, len(channels)
    )
    objectness = Pass(Kind.DIRECT, head.source, logits, cells, *packed_filters(conv, channels))
    marking, nothing = _mark_passing(logits), torch.tensor(_NO_OBJECT[conv.activation])
    copies = (copying(logits.part(n, 1), head.target.part(x, 1)) for n, x in enumerate(channels))
    fills = (replace(copy, factor=0, bias=per_channel(nothing)) for copy in copies)
    return [objectness, marking, *fills, replace(head, marks=marking.target)]


def _mark_passing(logits: Place) -> Pass:
    lanes, cells = np.arange(whole_vectors(logits.channels)), cells_of(logits)
    beyond = np.where(lanes < logits.channels, 0, -np.inf).astype(np.float32)
    return Pass(Kind.MARK_PASSING, logits, _marks(cells), cells, bias=beyond)


def _marks(windows: Windows) -> Place:
    return Place(Buffer(windows.rows, windows.columns, 1, MARKS), 0, 1)
