"""Running calls on tensors in order, and freeing each output after its last use."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

IMAGE = -1
"""The number of the network's input, among those of its steps."""


class Call(NamedTuple):
    """`run` takes the outputs of its `sources`, which are the names of earlier calls."""

    name: Hashable
    run: Callable[..., Any]
    sources: tuple[Hashable, ...]


class Program:
    def __init__(self, calls: Sequence[Call], heads: Sequence[Hashable]) -> None:
        self.calls, self._heads = calls, heads
        last_use = {x: i for i, call in enumerate(calls) for x in (*call.sources, call.name)}
        self._finished: list[list[Hashable]] = [[] for _ in calls]
        for name, position in last_use.items():
            if name not in heads:
                self._finished[position].append(name)

    def __call__(self, batch: Tensor) -> list[Tensor]:
        outputs: dict[Hashable, Any] = {IMAGE: batch.contiguous(memory_format=torch.channels_last)}
        for (name, run, sources), finished in zip(self.calls, self._finished, strict=True):
            outputs[name] = run(*[outputs[source] for source in sources])
            for unused in finished:
                del outputs[unused]
        return [outputs[head] for head in self._heads]
