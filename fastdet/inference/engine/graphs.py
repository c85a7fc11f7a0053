"""Replaying the work for inputs of a shape that has come before, with one launch."""

import warnings
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fastdet.inference.engine.cuda import Recording
from fastdet.inference.engine.devices import is_lack_of_memory, one_line

Work = Callable[[Sequence[Tensor | None]], list[Tensor]]
"""Work returns the packed detections, and then the heads that they came from."""
Record = Callable[[Callable[[], list[Tensor]]], Recording]

When = Literal["on repeat", "now", "never"]
"""When to record a new shape. On repeat, one that comes only once costs nothing."""

MOST_GRAPHS = 16
# A graph that was used within this many calls keeps its place, or varied shapes would be recorded
# over and over.
STALE_AFTER = 1000
_TOLERANCE = 0.05  # Of a head's largest value. One rounding in bf16 can grow to a fiftieth.


@dataclass
class _Graph:
    inputs: list[Tensor | None]
    replay: Callable[[], None]
    outputs: list[Tensor]
    last_used: int


class Graphs:
    """Not for two threads at once. What a call returns is valid until the next call."""

    def __init__(self, record: Record) -> None:
        self._record: Record | None = record
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: deque[Hashable] = deque(maxlen=MOST_GRAPHS)
        self._too_large: deque[Hashable] = deque(maxlen=MOST_GRAPHS)
        self._calls = 0

    def __len__(self) -> int:
        return len(self._graphs)

    @property
    def can_record(self) -> bool:
        return self._record is not None

    def clear(self) -> None:
        self._graphs.clear()

    def run(
        self,
        variant: Hashable,
        work: Work,
        inputs: Sequence[Tensor | None],
        when: When = "on repeat",
    ) -> tuple[list[Tensor], bool]:
        """`work(inputs)`, and whether a graph ran it. All else that it reads is in `variant`."""
        key = variant, *(None if x is None else (x.shape, x.dtype) for x in inputs)
        self._calls += 1
        if graph := self._graphs.get(key):
            graph.last_used = self._calls
            for fixed, new in zip(graph.inputs, inputs, strict=True):
                if fixed is not None and new is not None:
                    fixed.copy_(new, non_blocking=True)
            graph.replay()
            return graph.outputs, True
        due = when == "now" or (when == "on repeat" and key in self._seen)
        self._seen.append(key)
        if due and self._record and key not in self._too_large and self._make_room(when):
            own_inputs = [x if x is None else x.clone() for x in inputs]
            if graph := self._add(key, self._record, work, own_inputs):
                return graph.outputs, True
        return work(inputs), False

    def _make_room(self, when: When) -> bool:
        if len(self._graphs) == MOST_GRAPHS:
            oldest = min(self._graphs, key=lambda key: self._graphs[key].last_used)
            # A job gets no later chance, and a list of mixed shapes can have filled every place.
            if when == "now" or self._calls - self._graphs[oldest].last_used > STALE_AFTER:
                del self._graphs[oldest]
        return len(self._graphs) < MOST_GRAPHS

    def _add(
        self, key: Hashable, record: Record, work: Work, inputs: list[Tensor | None]
    ) -> _Graph | None:
        """Record a graph and replay it once. It is kept only if that gives the right results."""
        try:
            replay, outputs, expected = record(lambda: work(inputs))
            replay()
            if not _agree(outputs, expected):
                raise RuntimeError("its replay gives other results")
        except RuntimeError as error:
            if is_lack_of_memory(error):
                self._too_large.append(key)
                return None
            self._record = None
            self.clear()
            warnings.warn(
                f"A CUDA graph failed: {one_line(error)}. Going on without.", stacklevel=2
            )
        else:
            self._graphs[key] = _Graph(inputs, replay, outputs, self._calls)
        return self._graphs.get(key)


def _agree(replayed: list[Tensor], expected: list[Tensor]) -> bool:
    """Some cuDNN algorithms round differently each time. Equal heads must give equal detections."""
    heads = list(zip(replayed[1:], expected[1:], strict=True))
    if all(torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in heads):
        return torch.equal(replayed[0], expected[0])
    return all(
        torch.allclose(x, y, 0, _TOLERANCE * float(y.nan_to_num(0, 0, 0).abs().max()), True)
        for x, y in heads
    )
