"""Reading .weights files, which hold bare floats that only the cfg gives a meaning to."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdet.files import check_not_stand_in, naming
from fastdet.models.darknet.architecture import Architecture
from fastdet.models.darknet.sections import StoredConvolution
from fastdet.models.zero_tails import UNFINISHED, stops_short
from fastdet_kernels.errors import FastdetError

_OLD_HEADER_BYTES, _HEADER_BYTES = 16, 20
_BATCH_NORM_EPSILON = 1e-5


def stored_convolutions(architecture: Architecture) -> dict[int, StoredConvolution]:
    """The layers that have a block in the file, by their number, in file order."""
    return {
        index: layer.operation
        for index, layer in enumerate(architecture.layers)
        if isinstance(layer.operation, StoredConvolution) and layer.operation.owner == index
    }


class StoredBlock(NamedTuple):
    """One convolution's weights, as the file stores them."""

    kernel: np.ndarray
    vectors: np.ndarray
    """Rows of one value for each filter: the bias, then any batch norm's scale, mean, variance."""


def read_blocks(path: Path, architecture: Architecture) -> Iterator[tuple[int, StoredBlock]]:
    """Each stored layer's index and block. Zeros where the file was never written are an error."""
    zeros_from, cut, blank, ends_in_zero = 0, False, False, False
    for index, block in _unchecked_blocks(path, architecture):
        if cut and not block.vectors.any():
            break
        blank = not (block.vectors.any() or block.kernel.any())
        zeros_from = zeros_from if blank and ends_in_zero else index
        cut, ends_in_zero = stops_short(block.kernel), not block.kernel.flat[-1]
        yield index, block
    if cut or blank:
        raise FastdetError(
            f"{path}: the weights turn to zeros in {_describe(architecture, zeros_from)}, "
            f"{UNFINISHED}"
        )


def _unchecked_blocks(path: Path, architecture: Architecture) -> Iterator[tuple[int, StoredBlock]]:
    check_not_stand_in(path)
    with naming(path), path.open("rb") as file:
        file.seek(_header_size(path, file.read(8), architecture))
        for index, layer in stored_convolutions(architecture).items():
            filters, floats = (
                layer.kernel_shape[0],
                np.frombuffer(file.read(4 * layer.stored_floats), "<f4"),
            )
            vectors, flat = np.split(floats, [filters * (4 if layer.batch_norm else 1)])
            kernel = flat.reshape(-1, filters).T if layer.flipped else flat
            yield (
                index,
                StoredBlock(kernel.reshape(layer.kernel_shape), vectors.reshape(-1, filters)),
            )


def read_weights(path: Path, architecture: Architecture) -> dict[int, tuple[Tensor, Tensor]]:
    """The kernel and bias of each stored convolution, with its batch norm folded in."""
    weights = {}
    for index, block in read_blocks(path, architecture):
        weights[index] = fold(block)
        if not all(np.isfinite(tensor.numpy()).all() for tensor in weights[index]):
            raise FastdetError(
                f"{path}: {_describe(architecture, index)} has NaN or infinite weights. "
                "The file is damaged, or its training diverged"
            )
    return weights


def _header_size(path: Path, version: bytes, architecture: Architecture) -> int:
    """The header's length in bytes, as the file's size shows it. A wrong size is an error."""
    blocks = {i: 4 * layer.stored_floats for i, layer in stored_convolutions(architecture).items()}
    size, payload = path.stat().st_size, sum(blocks.values())
    major, minor = struct.unpack("<2i", version.ljust(8, b"\0"))
    header = _HEADER_BYTES if major * 10 + minor >= 2 else _OLD_HEADER_BYTES
    # One exporter writes the long header under an old version number, so that is accepted.
    # A short header under a new number is not: it looks the same as a file that is cut short.
    if size - payload in (header, _HEADER_BYTES):
        return size - payload
    problem = f"{size - payload - header:,} bytes are left over"
    if size < header + payload:
        problem, end = "The data ends in the header", header
        for index, length in blocks.items():
            if size >= end:
                problem = f"The data ends in {_describe(architecture, index)}"
            end += length
    raise FastdetError(
        f"{path}: expected {header + payload:,} bytes for {architecture.path}, got {size:,}. "
        f"{problem}. The file is damaged, or is for another cfg or another number of classes"
    )


def _describe(architecture: Architecture, index: int) -> str:
    return f"layer {index} (line {architecture.layers[index].section.line} of the cfg)"


def fold(block: StoredBlock) -> tuple[Tensor, Tensor]:
    """The block's kernel and bias, with its batch norm folded in."""
    kernel = np.empty(block.kernel.shape, np.float32)
    with np.errstate(all="ignore"):  # The caller reports what is not finite.
        bias, *statistics = block.vectors.astype(np.float64)
        factor = np.ones(len(bias))
        if statistics:
            scale, mean, variance = statistics
            factor = scale / np.sqrt(variance + _BATCH_NORM_EPSILON)
            bias = bias - mean * factor
        np.multiply(block.kernel, factor[:, None, None, None], out=kernel)
        return torch.from_numpy(kernel), torch.from_numpy(bias.astype(np.float32))
