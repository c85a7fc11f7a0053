"""A graph on a GPU: cuDNN's bare convolutions, each followed by a single Triton pass.

That pass adds the bias, activates, adds a shortcut, and pools or normalises where that is all that
follows. It writes straight into a join's buffer, and gives cuDNN the dense tensor that the next
convolution needs. In 16 bits, the image and the heads are padded to a multiple of 8 channels,
without which cuDNN pads each of them in a pass of its own.
"""

from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastdet.backends.forward import Forward
from fastdet.graph.aliasing import Alias, join_parts, plan_aliases
from fastdet.graph.graph import OUTPUT, Graph, Step
from fastdet.graph.nodes import Convolution, Join, Node, Normalise, Pool, Rescale, Slice, Window
from fastdet.graph.program import IMAGE, Call, Program
from fastdet_kernels.gpu import epilogue as kernels
from fastdet_kernels.gpu.launch import round_up

_CHANNEL_MULTIPLE = 8


def gpu_forward(graph: Graph, device: torch.device, dtype: torch.dtype) -> Forward:
    builder = _Builder(graph.to(device, dtype), pads=dtype.itemsize == 2)
    return Forward(Program(builder.calls(), graph.heads), True, builder.padded_channels)


class _JoinBuffer:
    """A join's output. The first step to write its channels knows its size, and allocates it."""

    tensor: Tensor

    def __init__(self, channels: int) -> None:
        self._channels = channels

    def slot(self, start: int, shape: tuple[int, ...], like: Tensor) -> Tensor:
        if not hasattr(self, "tensor"):
            self.tensor = _empty((shape[0], self._channels, *shape[2:]), like)
        return self.tensor.narrow(1, start, shape[1])


@dataclass(frozen=True)
class _Pass:
    """One Triton pass, and the convolution before it if there is one."""

    conv: Convolution | None
    pool: Window | None
    slot: Alias | None
    """Where the output goes in a join."""
    dense: Slice | None
    """The channels that other steps read, which the call returns as a tensor of their own."""

    def __call__(self, x: Tensor, *more: Any) -> Tensor | None:
        """`more` holds the shortcut's input if there is one, then the join's buffer likewise."""
        conv, pool, slot, dense = self.conv, self.pool, self.slot, self.dense
        values = _dense(conv.products(x) if conv else x)
        batch, channels, *size = values.shape
        size = list(pool.slide(*size)) if pool else size
        in_join = more[-1].slot(slot.start, (batch, channels, *size), values) if slot else None
        out, first = None, dense.start if dense else 0
        if dense and (slot or pool):
            out = _empty((batch, dense.stop - first, *size), values)
        elif dense:
            out = values
        bias, activation = (conv.bias, conv.activation) if conv else (None, "linear")
        targets = kernels.Targets(out, in_join, first)
        if pool:
            kernels.pooled_epilogue(values, bias, activation, *pool[:2], pool.padding[:2], targets)
        else:
            shortcut = _dense(more[0]) if len(more) > bool(slot) else None
            kernels.epilogue(values, bias, activation, shortcut, targets)
        # A head may have had filters added.
        return out[:, : dense.stop] if dense and out is values else out


class _Builder:
    """Turns each step into calls. With `pads`, the image and the heads get further channels."""

    def __init__(self, graph: Graph, pads: bool) -> None:
        self._graph, self._steps, self._readers, self._pads = (
            graph,
            graph.steps,
            graph.readers,
            pads,
        )
        self._padded = self._padded_steps() if pads else set()
        channels = round_up(graph.channels[IMAGE], _CHANNEL_MULTIPLE)
        self.padded_channels = channels if self._padded else None
        # By convolution: the pool or the norm that its pass takes over.
        self._absorbed = {x.sources[0]: i for i, x in self._steps.items() if self._can_absorb(x)}
        self._slots = {
            index: alias
            for index, alias in plan_aliases(graph).items()
            if _has_pass(self._steps[index].node) and index not in self._absorbed
        }

    def calls(self) -> list[Call]:
        joins = dict.fromkeys(slot.host for slot in self._slots.values())
        calls = [Call((x, Join), partial(_JoinBuffer, self._graph.channels[x]), ()) for x in joins]
        if self.padded_channels:
            calls.append(Call(IMAGE, partial(_pad_channels, self.padded_channels), (IMAGE,)))
        done = {*self._absorbed.values(), *map(self._only_slice_read, self._slots)}
        for index, (node, sources) in self._steps.items():
            if index in joins:
                parts = join_parts(self._graph, index)
                copied = {at: x for x, at in parts if self._slots.get(x) != (index, at)}
                fill = partial(_fill, [*copied])
                calls.append(Call(index, fill, ((index, Join), *copied.values())))
            elif index not in done:
                calls += self._calls_of(index, node, sources)
        return calls

    def _calls_of(self, index: int, node: Node, sources: tuple[int, ...]) -> list[Call]:
        match node:
            case Convolution() if index in self._absorbed:
                conv, follower = self._with_padding(index, node), self._absorbed[index]
                if isinstance(later := self._steps[follower].node, Pool):
                    return [self._pass(follower, sources, conv, later.window)]
                return [
                    Call(
                        (index, Normalise), partial(_convolve_and_normalise, conv, later), sources
                    ),
                    Call(index, itemgetter(0), ((index, Normalise),)),
                    Call(follower, itemgetter(1), ((index, Normalise),)),
                ]
            case Convolution() if _has_pass(node):
                return [self._pass(index, sources, self._with_padding(index, node), None)]
            case Convolution():
                node = self._with_padding(index, node)
            case Pool(window) if _has_pass(node):
                return [self._pass(index, sources, None, window)]
            case Rescale(scale, offsets):
                offsets = functional.pad(offsets, (0, self._channels_of(index) - len(offsets)))
                return [Call(index, partial(_rescale, offsets, scale), sources)]
        return [Call(index, node.run, sources)]

    def _pass(
        self, index: int, sources: tuple[int, ...], conv: Convolution | None, pool: Window | None
    ) -> Call:
        slot, whole = self._slots.get(index), Slice(0, self._graph.channels[index])
        if slot is None:
            return Call(index, _Pass(conv, pool, None, whole), sources)
        name, dense = index, whole if len(self._readers[index]) > 1 else None
        if (reader := self._only_slice_read(index)) is not None:
            name, dense = reader, self._steps[reader].node  # type: ignore[assignment]
        return Call(name, _Pass(conv, pool, slot, dense), (*sources, (slot.host, Join)))

    def _only_slice_read(self, index: int) -> int | None:
        """The slice that alone reads an output, apart from the join that holds the output."""
        others = [*self._readers[index]]
        others.remove(self._slots[index].host)
        is_slice = len(others) == 1 and others != [OUTPUT]
        return others[0] if is_slice and isinstance(self._steps[others[0]].node, Slice) else None

    def _with_padding(self, index: int, conv: Convolution) -> Convolution:
        source, *_ = (step := self._steps[index]).sources
        inputs = self._channels_of(source) - self._graph.channels[source]
        pads = self._pads and self._readers[index] == [OUTPUT] and _is_ordinary(step)
        filters = -len(conv.bias) % _CHANNEL_MULTIPLE if pads and _has_pass(conv) else 0
        if not (inputs or filters):
            return conv
        kernel = _dense(functional.pad(conv.kernel, (0, 0, 0, 0, 0, inputs, 0, filters)))
        return replace(conv, kernel=kernel, bias=functional.pad(conv.bias, (0, filters)))

    def _channels_of(self, index: int) -> int:
        padded = self.padded_channels if index in self._padded else None
        return padded or self._graph.channels[index]

    def _padded_steps(self) -> set[int]:
        """The image and its rescaled form, if nothing but ordinary convolutions reads them."""
        padded = {IMAGE}
        for index, step in self._steps.items():
            if padded.isdisjoint(step.sources):
                continue
            if isinstance(step.node, Rescale):
                padded.add(index)
            elif not _is_ordinary(step):
                return set()
        return padded if padded.isdisjoint(self._graph.heads) else set()

    def _can_absorb(self, step: Step) -> bool:
        """Whether the pass of the convolution before `step` can do its work."""
        first = self._steps.get(source := step.sources[0])
        if not (first and isinstance(first.node, Convolution) and _has_pass(first.node)):
            return False
        is_pool = isinstance(step.node, Pool) and len(self._readers[source]) == 1
        fits = (is_pool and _has_pass(step.node)) or isinstance(step.node, Normalise)
        return fits and len(first.sources) == 1


def _has_pass(node: Node) -> bool:
    if isinstance(node, Pool):
        return not node.average and node.window.size <= kernels.LARGEST_WINDOW
    return isinstance(node, Convolution) and node.activation in kernels.ACTIVATIONS


def _is_ordinary(step: Step) -> bool:
    """Whether `step` is a convolution that can be padded: one with no groups and no shortcut."""
    return isinstance(step.node, Convolution) and step.node.groups == len(step.sources) == 1


def _dense(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _empty(shape: tuple[int, ...], like: Tensor) -> Tensor:
    batch, channels, height, width = shape
    return like.new_empty(batch, height, width, channels).permute(0, 3, 1, 2)


def _pad_channels(channels: int, x: Tensor) -> Tensor:
    if x.shape[1] == channels:
        return x
    return functional.pad(x.permute(0, 2, 3, 1), (0, channels - x.shape[1])).permute(0, 3, 1, 2)


def _rescale(offsets: Tensor, scale: float, x: Tensor) -> Tensor:
    out = _empty(x.shape, x)
    kernels.epilogue(_dense(x), offsets, "linear", None, kernels.Targets(out), scale)
    return out


def _convolve_and_normalise(conv: Convolution, norm: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    values = _dense(conv.products(x))
    out = _empty(values.shape, values)
    kernels.normalising_epilogue(values, conv.bias, conv.activation, norm.scales, norm.epsilon, out)
    return values, out


def _fill(starts: list[int], buffer: _JoinBuffer, *inputs: Tensor) -> Tensor:
    """Finish a join, with the inputs that no pass has written into it."""
    for start, x in zip(starts, inputs, strict=True):
        buffer.slot(start, x.shape, x).copy_(x)
    return buffer.tensor
