"""The launch plan that every op that suppresses shares: select, order, suppress, write."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet_kernels.gpu.candidates import Selection, clear_kernel, select_kernel
from fastdet_kernels.gpu.finish import finish_kernel
from fastdet_kernels.gpu.launch import ceil_div, round_up, striding_grid
from fastdet_kernels.gpu.order import order_launches
from fastdet_kernels.gpu.overlap import measure_of
from fastdet_kernels.gpu.plans import Launch, LaunchPlan
from fastdet_kernels.gpu.scratch import TALLIES, TILE, WORD, Room, Scratch, scratch_buffers
from fastdet_kernels.gpu.suppress import mark_kernel, mask_length, resolve_kernel
from fastdet_kernels.padded import PaddedDetections, allocate_padded
from fastdet_kernels.settings import MAX_SCORES, LiveSettings, NmsSettings

PANEL, LONE_PANEL = 4096, 6144
# At low thresholds, as few as one candidate in six survives.
CANDIDATES_PER_SURVIVOR = 6
# An image's buffer holds at least this many keys, and this many for each slot of its output.
FEWEST_KEYS, KEYS_PER_SLOT = 2**15, 32
ROUND_SIZE = 4096
_TILE: int = TILE.value


class Selector(NamedTuple):
    """How an op reads its input. See `candidates.py`."""

    function: Any
    source: tuple[Any, ...]
    batch: int
    num_rows: int
    num_classes: int
    blocks: int
    """The number of blocks of rows in each image."""
    block_rows: int
    given_classes: bool = False


class DetectionPlan(NamedTuple):
    plan: LaunchPlan
    batch: int
    num_rows: int

    def detect(self, inputs: tuple[Any, ...], settings: NmsSettings) -> PaddedDetections:
        out = allocate_padded(self.batch, settings.max_det, self.plan.device)
        self.plan.run(inputs, out, live_thresholds(settings), self.num_rows)
        return out


def live_thresholds(settings: NmsSettings) -> Tensor | None:
    return settings.thresholds if isinstance(settings, LiveSettings) else None


def panels_for(batch: int, max_det: int, most: int) -> list[tuple[int, int]]:
    """The start and size of each panel, for images with at most `most` candidates.

    The first is small, since it often fills the output, and an empty panel costs only its two
    launches. One or two images leave the device half idle, so for them it is launches that count.
    """
    end = round_up(min(most, max(PANEL, CANDIDATES_PER_SURVIVOR * max_det)), _TILE)
    if batch <= 2 and end <= LONE_PANEL:
        return [(0, end)]
    first = min(PANEL, end, round_up(2 * max_det, _TILE))
    return [(0, first), *((start, min(PANEL, end - start)) for start in range(first, end, PANEL))]


def _capacity(selector: Selector, settings: NmsSettings) -> int:
    """How many keys of one image to make room for."""
    wanted = settings.capacity(selector.num_rows, selector.num_classes)
    if settings.max_candidates is not None:
        return wanted
    one_round = ROUND_SIZE + selector.block_rows * selector.num_classes
    return min(
        wanted, max(FEWEST_KEYS, KEYS_PER_SLOT * settings.max_det, one_round, selector.num_rows)
    )


def plan_detection(
    selector: Selector, settings: NmsSettings, device: torch.device, one_launch: bool = False
) -> DetectionPlan:
    """With `one_launch`, a single program does all of each image's work, and sets no flags."""
    function, source, batch, num_rows, num_classes, blocks, _, given_classes = selector
    max_det, top_k = settings.max_det, settings.top_k_per_class or 0
    capacity, wanted = _capacity(selector, settings), settings.capacity(num_rows, num_classes)
    # The panels are planned without the number of classes, so that they never depend on it.
    most = capacity if settings.best_class_only else MAX_SCORES
    panels, keys = panels_for(batch, max_det, most), round_up(capacity, _TILE)
    room = Room(
        rows=round_up(num_rows, _TILE),
        keys=keys,
        slots=keys + round_up(min(max_det, wanted), _TILE),
        mask=mask_length(min(keys, max(size for _, size in panels))),
        classes=round_up(num_classes, _TILE),
    )
    reading = source, Selection(float(settings.conf), *settings.clip_bounds), blocks, num_classes
    measure = measure_of(settings)
    # Overlaps must round as torchvision's do, and scores alike in both kernels that select.
    exact: dict[str, Any] = {"enable_fp_fusion": False}

    launches = [
        Launch(clear_kernel, (ceil_div(batch * TALLIES.value, _TILE),), batch, _TILE),
        Launch(select_kernel, (batch * blocks,), room, *reading, capacity, function, **exact),
        *order_launches(batch, room, num_classes, capacity, most),
    ]
    for start, size in panels:
        panel, tiles = (room, capacity, max_det, start, size), min(size, keys) // _TILE
        words = (min(size, keys) + min(start, max_det)) // WORD.value
        grid = striding_grid(batch, tiles * words, fewest_programs=tiles)
        launches.append(Launch(mark_kernel, grid, *panel, measure, top_k, **exact))
        launches.append(Launch(resolve_kernel, (batch,), *panel))
    in_rounds = one_launch or capacity < wanted
    # Without rounds it reads no input, and one compiled kernel serves every op.
    launches[-1] = Launch(
        finish_kernel, (batch,), *panel, measure, top_k,
        source if in_rounds else None, *reading[1:], ROUND_SIZE,
        function if in_rounds else None, one_launch,
        unused=() if in_rounds else ("inputs",), registers=255, **exact,
    )  # fmt: skip
    buffers = scratch_buffers(batch, room, given_classes)
    plan = LaunchPlan(device, launches[-1:] if one_launch else launches, Scratch, buffers)
    return DetectionPlan(plan, batch, num_rows)
