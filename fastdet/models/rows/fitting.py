"""The one check of whether a table has a layout. A named layout must pass it too."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fastdet.models.rows.layouts import LAYOUTS, RowLayout
from fastdet.options import Layout
from fastdet_kernels.box_coding import BoxCoding

_STRIDES = (8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (4, 8, 16, 32, 64), (16, 32)
_MOST_SELECTED = 1000
_ROUNDING = 0.01  # How far a quantised score may pass 0 or 1.
# Where there is no object, plain class scores stay below this. Those that follow objectness do not.
_MOST_FOR_BACKGROUND = 0.01


class Fit(NamedTuple):
    """A layout that a table may have."""

    name: Layout
    layout: RowLayout
    """With the table's own orientation, units and strides."""
    has_usual_rows: bool
    """The number of rows is the layout's own, for the usual strides."""
    is_turned: bool
    """Rows and columns are the other way round than in the layout's own exports."""


def fits_of(
    table: Tensor,
    size: tuple[int, int],
    extra_columns: int,
    classes: int | None,
    stated: tuple[Layout, ...],
) -> Iterator[Fit]:
    """The layouts that read this table [1, *, *] of a blank picture as boxes and scores.

    Args:
        classes: How many classes the network says that it has.
        stated: The layouts that its file points to.
    """
    for name, usual in LAYOUTS:
        if stated == (name,) == ("fastdet",):  # We wrote it, whatever its weights make of a blank.
            yield Fit(name, usual, has_usual_rows=True, is_turned=False)
            continue
        for transposed in usual.transposed, not usual.transposed:
            layout = replace(usual, transposed=transposed, extra_columns=extra_columns)
            rows = layout.rows(table)[0]
            if not _has_scores(layout, rows):
                continue
            strides = _strides_for(len(rows) / (layout.rows_per_cell or 1), size)
            if not (fitted := _with_its_boxes(layout, rows, size, strides, stated == (name,))):
                continue
            counted = rows.shape[1] - layout.first_class_column == classes
            if name in stated or counted or _has_its_objectness(fitted, usual, rows, strides):
                is_usual = _has_usual_rows(layout, rows, size)
                yield Fit(name, fitted, is_usual, transposed != usual.transposed)
                break


def _has_scores(layout: RowLayout, rows: Tensor) -> bool:
    if rows.shape[1] <= layout.first_class_column:
        return False
    are_numbers = rows.shape[1] == 6 and bool((rows[:, 5] == rows[:, 5].round()).all())
    # A grid's class scores can be all 0 or all 1 too, but then its boxes are no corners.
    may_be_scores = not are_numbers or (layout.rows_per_cell and not _are_corners(rows))
    if not (are_numbers if layout.finished else may_be_scores):
        return False
    if layout.logits:
        return bool(rows[:, 4:].median() < -1)
    scores = rows[:, 4:5] if layout.finished else rows[:, 4:]
    return not ((scores < -_ROUNDING) | (scores > 1 + _ROUNDING)).any()


def _with_its_boxes(
    layout: RowLayout, rows: Tensor, size: tuple[int, int], strides: tuple[int, ...], trusted: bool
) -> RowLayout | None:
    """`layout` with the units of these rows' boxes, or None if they are not of its kind."""
    if not layout.rows_per_cell or layout.finished:
        in_fractions = bool(0 < rows[:, :4].abs().max() < 3)
        # A network that has learnt little gives boxes that look like the other kind.
        if not trusted and _are_corners(rows) != (layout.boxes == "corners"):
            return None
        if layout.boxes == "corners":
            return replace(layout, in_fractions=in_fractions)
        return layout if in_fractions else None
    # Sizes can exceed their centres on a small input, but only a far corner moves with the first.
    if _are_corners(rows) and torch.corrcoef(rows[:, :4].T).diagonal(2).min() > 0.5:
        return None
    # Decoded centres lie all over the input, and raw ones within a few cells of 0.
    if rows[:, 0].median() > size[1] / 4:
        return layout if layout.boxes == "centres" else None
    if not strides:
        return None
    even = torch.linspace(0, 1, len(rows), device="cpu")[:, None]
    are_spread = ((rows[:, :2].sort(0).values - even).abs().mean(0) < 0.1).all()
    if are_spread and (rows[:, 2:4] >= 0).all():
        return replace(layout, in_fractions=True) if layout.boxes == "centres" else None
    return replace(layout, strides=strides) if layout.boxes == "cells" else None


def _are_corners(rows: Tensor) -> bool:
    return bool((rows[:, 2:4] >= rows[:, :2]).all(1).float().mean() > 0.9)


def _has_its_objectness(
    layout: RowLayout, usual: RowLayout, rows: Tensor, strides: tuple[int, ...]
) -> bool:
    """Objectness could be read as one more class. Unless the shape tells, the values must."""
    is_plain = layout.transposed or (layout.rows_per_cell == 3 and strides) or layout.strides
    is_as_usual = is_plain and layout.transposed == usual.transposed
    if layout.finished or not layout.rows_per_cell or is_as_usual:
        return True
    return layout.has_objectness == bool(rows[:, 4:].amax(1).median() > _MOST_FOR_BACKGROUND)


def _has_usual_rows(layout: RowLayout, rows: Tensor, size: tuple[int, int]) -> bool:
    """A grid has its rows for each cell. Rows that a network has selected are sorted, or few."""
    scores, count = rows[:, 4], len(rows)
    if layout.finished and scores[0] > scores[-1] and (scores[:-1] >= scores[1:]).all():
        return not layout.rows_per_cell
    if layout.rows_per_cell:
        return bool(_strides_for(count / layout.rows_per_cell, size))
    return count <= _MOST_SELECTED and not any(_strides_for(count / x, size) for x in (1, 3))


def _strides_for(cells: float, size: tuple[int, int]) -> tuple[int, ...]:
    """The usual strides whose grids have this many cells, if any do."""
    return next((x for x in _STRIDES if BoxCoding(*size, x).levels()[1] == cells), ())
