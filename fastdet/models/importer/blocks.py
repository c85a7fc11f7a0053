"""Telling which of our nodes a run of reshapes and products inside a network amounts to."""

import math
from dataclasses import replace
from itertools import groupby, product

import numpy as np
import torch

from fastdet.graph.nodes import Add, Attention, Convolution, Join, Rescale, Slice, Window
from fastdet.graph.program import IMAGE
from fastdet.models.importer.probing import Probed, Prober

_FEWEST_KEYS = 4  # In a group of attention, if there are several.
_AREAS = 1, 4  # YOLO12 attends within quarters of its larger grid.


def as_step(prober: Prober, probed: Probed) -> int | None:
    """A new step that gives what the probe saw: some channels, a scaling, attention or a sum."""
    builder, values, (first, *others) = prober.builder, probed.values, sorted(probed.steps)
    inputs = [prober.made_up(x) for x in (first, *others)]
    if values.ndim != 4 or any(x.shape[2:] != values.shape[2:] for x in inputs):
        return None
    if others:
        is_sum = len({x.shape for x in inputs}) == 1 and prober.agree(values, sum(inputs))
        return builder.add(Add(), first, *others) if is_sum else None
    if (channels := _channels_taken(values, inputs[0])) is not None:
        runs = [
            [x for _, x in run] for _, run in groupby(enumerate(channels), lambda x: x[1] - x[0])
        ]
        return builder.add(Join(), *(builder.add(Slice(x[0], x[-1] + 1), first) for x in runs))
    if first == IMAGE:
        return _as_scaling(prober, values)
    keys = (inputs[0].shape[1] - values.shape[1]) // 2
    for areas, groups in product(_AREAS, range(1, max(1, keys // _FEWEST_KEYS) + 1)):
        fits = keys > 0 and (
            keys % groups == inputs[0].shape[1] % groups == math.prod(values.shape[2:]) % areas == 0
        )
        node = Attention(groups, keys // groups, areas)
        if fits and prober.agree(values[:1], node.run(torch.from_numpy(inputs[0][:1])), scale=5):
            return builder.add(node, first)
    return None


def after_space_to_depth(prober: Prober, probed: Probed, conv: Convolution) -> int | None:
    """A new step for `conv`, if the probe saw 2x2 cells move into channels, as YOLOX begins.

    The two together are one convolution of twice the size and stride.
    """
    (source, *others), (size, stride, padding, dilation) = probed.steps, conv.window
    whole = prober.made_up(source)
    if others or (conv.groups, dilation) != (1, 1) or whole.shape[2] % 2 or whole.shape[3] % 2:
        return None
    corners = list(product((0, 1), repeat=2))
    moved = np.concatenate([whole[..., y::2, x::2] for y, x in corners], 1)
    if (taken := _channels_taken(probed.values, moved)) is None or len(taken) != conv.kernel.shape[
        1
    ]:
        return None
    kernel = conv.kernel.new_zeros(len(conv.kernel), whole.shape[1], 2 * size, 2 * size)
    for own, (corner, channel) in enumerate(divmod(x, whole.shape[1]) for x in taken):
        y, x = corners[corner]
        kernel[:, channel, y::2, x::2] += conv.kernel[:, own]
    top, left, bottom, right = (2 * x for x in padding)
    window = Window(2 * size, (2 * stride[0], 2 * stride[1]), (top, left, bottom, right))
    return prober.builder.add(replace(conv, kernel=kernel, window=window), source)


def _as_scaling(prober: Prober, values: np.ndarray) -> int | None:
    """A new step for the picture's channels, scaled and reordered, as channels-last files begin."""
    image = prober.made_up(IMAGE)
    given, made = (np.moveaxis(x, 1, -1).reshape(-1, x.shape[1]) for x in (image, values))
    given = np.column_stack([given, np.ones(len(given))])
    fitted = np.linalg.lstsq(given[:4096], made[:4096])[0]
    if not prober.agree(made, given @ fitted, scale=abs(fitted[:-1]).max()):
        return None
    kernel, bias = (torch.tensor(x, dtype=torch.float32) for x in (fitted[:-1].T, fitted[-1]))
    scale = float(kernel[0, 0])
    if prober.agree(kernel, scale * np.eye(image.shape[1]), scale=abs(scale)):
        return prober.builder.add(Rescale(scale, bias), IMAGE)
    return prober.builder.add(Convolution(kernel[..., None, None], bias, Window()), IMAGE)


def _channels_taken(values: np.ndarray, source: np.ndarray) -> list[int] | None:
    """For each channel of `values`, the channel of `source` that it equals, if all have one."""
    if values.ndim != 4 or values.shape[2:] != source.shape[2:] or len(values) != len(source):
        return None
    by_start = {x.flat[:4].tobytes(): index for index, x in enumerate(source[0])}
    taken = [by_start.get(x.flat[:4].tobytes(), 0) for x in values[0]]
    return taken if np.array_equal(values, source[:, taken]) else None
