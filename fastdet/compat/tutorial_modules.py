"""The tutorial's view of a cfg: dicts of strings, and a module for each layer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastdet.files import StrPath
from fastdet.graph.activations import ACTIVATIONS
from fastdet.graph.nodes import Node
from fastdet.models.darknet.architecture import Architecture, build_architecture
from fastdet.models.darknet.cfg import Section, read_sections
from fastdet.models.darknet.heads import Head
from fastdet.models.darknet.sections import StoredConvolution
from fastdet.models.darknet.weights import StoredBlock, fold, stored_convolutions

Block = dict[str, Any]


class _ParsedBlock(Block):
    """A block that remembers its section of the cfg file, so that messages can name the line."""

    section: Section


class EmptyLayer(nn.Module):
    """A placeholder for a layer, such as a route, that does not just read the previous one."""


class DetectionLayer(nn.Module):
    def __init__(self, anchors: Sequence[tuple[float, float]]) -> None:
        super().__init__()
        self.anchors = anchors


class _Activation(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.name](x)


class _Operation(nn.Module):
    def __init__(self, node: Node) -> None:
        super().__init__()
        self.node = node

    def forward(self, x: Tensor) -> Tensor:
        return self.node.run(x)


def parse_cfg(cfgfile: StrPath) -> list[Block]:
    blocks: list[Block] = []
    for section in read_sections(Path(cfgfile)):
        block = _ParsedBlock({key: entry.value for key, entry in section.entries.items()})
        block["type"], block.section = section.name, section
        blocks.append(block)
    return blocks


def architecture_of(blocks: Sequence[Block]) -> Architecture:
    sections = []
    for number, block in enumerate(blocks):
        origin = getattr(block, "section", None) or Section(Path("blocks"), number, "")
        sections.append(section := Section(origin.path, origin.line, block["type"]))
        for key, value in block.items():
            if key != "type":
                text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
                line = origin.entries[key].line if key in origin.entries else origin.line
                section.add(key, text, line)
    architecture = build_architecture(sections[0].path if sections else Path("blocks"), sections)
    architecture.shapes(architecture.input.size)  # Its limits, before anything is allocated.
    return architecture


def create_modules(blocks: Sequence[Block]) -> tuple[Block, nn.ModuleList]:
    module_list = nn.ModuleList()
    for index, placed in enumerate(architecture_of(blocks).layers):
        block, layer = blocks[index + 1], placed.operation
        parts: dict[str, nn.Module]
        if isinstance(layer, StoredConvolution):
            parts = _convolution(layer)
        elif isinstance(layer, Head):
            parts = {"Detection": DetectionLayer(list(layer.spec.heads[0].anchors))}
        elif isinstance(layer, Node) and placed.sources == (index - 1,):
            parts = {block["type"]: _Operation(layer)}
        else:
            parts = {block["type"]: EmptyLayer()}
        if isinstance(block.get("layers"), str):  # Copies of the tutorial's `forward` rely on this.
            block["layers"] = block["layers"].split(",")
        module_list.append(sequence := nn.Sequential())
        for name, part in parts.items():
            sequence.add_module(f"{name}_{index}", part)
    return blocks[0], module_list


def _convolution(layer: StoredConvolution) -> dict[str, nn.Module]:
    filters, inputs, size, _ = layer.kernel_shape
    _, stride, padding, dilation = layer.window
    geometry = stride, padding[:2], dilation, layer.groups
    conv = nn.Conv2d(inputs * layer.groups, filters, size, *geometry, not layer.batch_norm)
    parts: dict[str, nn.Module] = {"conv": conv}
    if layer.batch_norm:
        parts["batch_norm"] = nn.BatchNorm2d(filters)
    if layer.activation != "linear":
        parts[layer.activation] = _Activation(layer.activation)
    return parts


def _tensors(sequence: Any) -> list[Tensor]:
    """A convolution's tensors, in the order of a `StoredBlock`'s kernel and vectors."""
    conv = sequence[0]
    if conv.bias is not None:
        return [conv.weight, conv.bias]
    norm = sequence[1]
    return [conv.weight, norm.bias, norm.weight, norm.running_mean, norm.running_var]


def store(block: StoredBlock, sequence: nn.Module) -> None:
    """Copy a block of a .weights file into a convolution's modules."""
    with torch.no_grad():
        for tensor, values in zip(_tensors(sequence), (block.kernel, *block.vectors), strict=True):
            tensor.copy_(torch.tensor(values))


def folded(
    architecture: Architecture, module_list: nn.ModuleList
) -> dict[int, tuple[Tensor, Tensor]]:
    """Each stored convolution's kernel and bias, with its batch norm folded in."""
    weights = {}
    for index in stored_convolutions(architecture):
        kernel, *vectors = (x.float().numpy(force=True) for x in _tensors(module_list[index]))
        weights[index] = fold(StoredBlock(kernel, np.stack(vectors)))
    return weights
