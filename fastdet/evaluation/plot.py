"""Precision against recall, as one SVG picture with a panel for each class."""

from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np

from fastdet.evaluation.scores import ClassScore
from fastdet.wording import printable

_COLUMNS, _PANEL, _SIDE, _MARGIN = 5, 200, 150, 36
_STYLE = """
text {font: 12px sans-serif; fill: #222}
.tick {font-size: 10px; fill: #666; text-anchor: middle}
.grid {fill: none; stroke: #ccc}
.curve {fill: #2a6fbb; fill-opacity: 0.2; stroke: #2a6fbb}
.best {fill: #d9480f; stroke: white}
"""


_Counts = dict[str, Any] | None


def precision_recall_svg(
    curves: Sequence[tuple[str, ClassScore, _Counts]], best_conf: float | None
) -> str:
    """Each curve has its class's name, and its counts at `best_conf`, which a dot marks."""
    width = _PANEL * _COLUMNS + _MARGIN // 2
    height = _PANEL * -(-len(curves) // _COLUMNS) + _MARGIN
    title = "Precision (up) against recall (across) at IoU 0.5, with each class's AP50"
    if best_conf is not None:
        title += f". Dots mark a score of {best_conf:g}, which gives the best F1"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}">',
            f'<style>{_STYLE}</style><rect width="100%" height="100%" fill="white"/>',
            f'<text x="{_MARGIN}" y="20">{title}</text>',
            *(_panel(number, *curve) for number, curve in enumerate(curves)),
            "</svg>",
        ]
    )


def _panel(number: int, name: str, score: ClassScore, counts: _Counts) -> str:
    row, column = divmod(number, _COLUMNS)
    # One step for each pixel column, whatever the number of detections.
    reached = np.searchsorted(score.recall, (np.arange(_SIDE) + 0.5) / _SIDE)
    tops = _SIDE * (1 - np.append(score.precision, 0)[reached])
    steps = "".join(f"V{top:.1f}h1" for top in tops)
    ticks = "".join(
        f'<text class="tick" x="{_SIDE * at}" y="{_SIDE + 13}">{at}</text>'
        f'<text class="tick" x="-11" y="{_SIDE * (1 - at) + 4}">{at}</text>'
        for at in (0, 0.5, 1)
    )
    label = escape(printable(name if len(name) <= 20 else f"{name[:19]}…"))
    half, dot = _SIDE / 2, ""
    if counts and counts["precision"] is not None:
        x, y = _SIDE * counts["recall"], _SIDE * (1 - counts["precision"])
        dot = f'<circle class="best" cx="{x:.1f}" cy="{y:.1f}" r="4"/>'
    return (
        f'<g transform="translate({column * _PANEL + _MARGIN} {row * _PANEL + 56})">'
        f'<text y="-8">{label}: {100 * score.figures["ap50"]:.1f}</text>{ticks}'
        f'<path class="grid" d="M0 0H{_SIDE}V{_SIDE}H0ZM0 {half}H{_SIDE}M{half} 0V{_SIDE}"/>'
        f'<path class="curve" d="M0 {_SIDE}{steps}V{_SIDE}"/>{dot}</g>'
    )
