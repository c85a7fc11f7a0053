"""Sharing a CPU's cores out by images.

A lane takes its own images from pixels to detections, on its own share of the cores. Lanes never
wait for one another, and one's Python runs while the others are in their networks.
"""

import threading
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

import torch

from fastdet.threads import openmp
from fastdet_kernels.cpu.threads import in_parallel

_Part = TypeVar("_Part")
_Result = TypeVar("_Result")

# A lane takes as many images as fill these bytes in the network's largest layer. Fewer repeat each
# call's overhead, and more leave the cache.
_LAYER_BYTES, _MOST_IMAGES = 15 << 20, 8
_inside = threading.local()


def images_per_lane(layer_bytes: int) -> int:
    return max(1, min(_MOST_IMAGES, _LAYER_BYTES // layer_bytes))


def lane_count() -> int:
    """How many lanes may run: 1 within a lane, or where a lane's threads cannot be limited."""
    is_inside = getattr(_inside, "a_lane", False)
    return 1 if is_inside or not openmp.libraries() else torch.get_num_threads()


def even_parts(count: int, size: int, lanes: int) -> list[slice]:
    """Slices of at most `size` of `count` items, so that every lane gets nearly the same total."""
    if count <= size * lanes:  # A second round would cost more than it evens out.
        return [slice(start, start + size) for start in range(0, count, size)]
    each, rest = divmod(count, lanes)
    rounds = [size] * (each // size) + [each % size] * bool(each % size)
    lengths = [length for length in rounds for _ in range(lanes)] + [1] * rest
    return [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]


def in_lanes(
    work: Callable[[_Part], list[_Result]],
    parts: Sequence[_Part],
    most: int | None = None,
    widen_last: bool = False,
) -> list[_Result]:
    """The joined results of `work` on each part, with up to `most` parts running at once.

    With `widen_last`, the parts that do not fill a last round divide all the cores among them.
    """
    lanes = 1 if most == 1 else min(lane_count(), len(parts), most or len(parts))
    if lanes <= 1:
        return [result for part in parts for result in work(part)]
    threads, count = torch.get_num_threads(), len(parts) - widen_last * (len(parts) % lanes)

    def in_lane(index: int) -> list[_Result]:
        before, _inside.a_lane = torch.get_num_threads(), True
        try:
            openmp.limit_threads((threads + index % lanes) // lanes)
            return work(parts[index])
        finally:
            openmp.limit_threads(before)
            _inside.a_lane = False

    results = [x for each in in_parallel(in_lane, range(count), lanes) for x in each]
    return results + in_lanes(work, parts[count:], most)
