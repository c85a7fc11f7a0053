"""From a cfg section to what it does, with Darknet's defaults."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from fastdet.graph import nodes
from fastdet.graph.activations import ACTIVATIONS
from fastdet.graph.nodes import Shape, ShapeError, Window
from fastdet.models.darknet.cfg import Section

_TRAINING_KEYS = frozenset(
    """
    angle assisted_excitation bin_output burnin_update clip dont_update dontsave dot dropblock
    dropblock_size_abs dropblock_size_rel grad_centr learning_rate onlyforward probability reverse
    smooth stopbackward stream train_only_bn wait_stream
    """.split()  # noqa: SIM905
)


class Operation(Protocol):
    """What a section does: a node of the graph, or one of Darknet's own forms that become nodes."""

    def shape(self, *inputs: Shape) -> Shape: ...


@dataclass(frozen=True)
class StoredConvolution:
    """A convolution whose weights are still in the .weights file, and how they lie there."""

    kernel_shape: tuple[int, int, int, int]
    window: Window
    groups: int
    activation: str
    batch_norm: bool
    flipped: bool
    owner: int
    """The layer whose weights it uses: itself, unless it shares another's."""

    @property
    def stored_floats(self) -> int:
        return self.kernel_shape[0] * (4 if self.batch_norm else 1) + math.prod(self.kernel_shape)

    def shape(self, *inputs: Shape) -> Shape:
        return Shape(self.kernel_shape[0], *self.window.slide(*inputs[0][1:]))


@dataclass(frozen=True)
class Route:
    """Joins slice `group_id` of `groups` from each input's channels."""

    groups: int
    group_id: int

    def slice_of(self, source: Shape) -> nodes.Slice:
        width, rest = divmod(source.channels, self.groups)
        if rest:
            raise ShapeError(f"expected channels that divide into {self.groups} groups")
        return nodes.Slice(width * self.group_id, width * (self.group_id + 1))

    def shape(self, *inputs: Shape) -> Shape:
        return nodes.Join().shape(*(self.slice_of(x).shape(x) for x in inputs))


@dataclass(frozen=True)
class Layer:
    """A section in its place in the network."""

    section: Section
    operation: Operation
    sources: tuple[int, ...]


@dataclass(frozen=True)
class Context:
    """What reading a section needs to know of the layers before it."""

    earlier: Sequence[Layer]
    input_channels: int

    @property
    def previous(self) -> int:
        return len(self.earlier) - 1

    def references(self, section: Section, key: str, single: bool = False) -> tuple[int, ...]:
        """The indices of the layers that `key` names. Negative numbers count back from this one."""
        count = len(self.earlier)
        listed = section.integers(key)
        if not listed or (single and len(listed) > 1):
            raise section.error(f"expected {'one layer' if single else 'layer numbers'}", key)
        if not all(-count <= number < count for number in listed):
            raise section.error(f"expected only the {count} layers before this one", key)
        return tuple(number % count for number in listed)


MAX_WINDOW = 256

_Parsed = tuple[Operation, tuple[int, ...]]


def _activation(section: Section, default: str = "linear") -> str:
    return section.choice("activation", default, ACTIVATIONS)


def _stride(section: Section) -> tuple[int, int]:
    section.refuse("antialiasing")
    stride = section.integer("stride", 1)
    return section.integer("stride_y", stride), section.integer("stride_x", stride)


def _window(section: Section, size: int, padding: int, dilation: int = 1) -> Window:
    """`padding` is the total of two opposite sides, of which the later gets any odd cell."""
    # Huge padding or a huge window costs memory or time that the limits on shapes do not see.
    if max(size * dilation, padding // 2) > MAX_WINDOW:
        raise section.error(f"expected a window and padding of at most {MAX_WINDOW:,} cells")
    before, after = padding // 2 * dilation, (padding - padding // 2) * dilation
    return Window(size, _stride(section), (before, before, after, after), dilation)


def _convolution(section: Section, context: Context) -> _Parsed:
    section.refuse("binary", "xnor", "coordconv", "deform")
    section.refuse("sway", "rotate", "stretch", "stretch_sway")
    filters, size = section.integer("filters", 1), section.integer("size", 1)
    groups = max(1, section.integer("groups", 1, least=0))
    if filters % groups or context.input_channels % groups:
        counts = f"the {context.input_channels} input channels and the {filters} filters"
        raise section.error(f"expected a divisor of {counts}", "groups")
    padding, dilation = section.integer("padding", 0, least=0), section.integer("dilation", 1)
    if section.flag("pad"):
        padding = size // 2
    if size == 1:
        dilation = 1
    if dilation > 1 and 2 * padding + 1 != size:
        raise section.error("dilation is supported only with an odd size and pad=1", "dilation")
    layer = StoredConvolution(
        kernel_shape=(filters, context.input_channels // groups, size, size),
        window=_window(section, size, 2 * padding, dilation),
        groups=groups,
        activation=_activation(section, "logistic"),
        batch_norm=section.flag("batch_normalize") | section.flag("cbn"),
        flipped=section.flag("flipped"),
        owner=len(context.earlier),
    )
    if section.text("share_index"):
        shared = context.earlier[
            context.references(section, "share_index", single=True)[0]
        ].operation
        if not isinstance(shared, StoredConvolution) or (
            (shared.kernel_shape, shared.batch_norm) != (layer.kernel_shape, layer.batch_norm)
        ):
            raise section.error("expected a convolution with weights of this shape", "share_index")
        layer = replace(layer, owner=shared.owner)
    return layer, (context.previous,)


def _pool(section: Section, context: Context, average: bool) -> _Parsed:
    section.refuse("maxpool_depth", "maxpool_zero_nonmax")
    section.used |= {"pad", "out_channels"}  # Darknet gives these no effect here.
    size = section.integer("size", section.integer("stride", 1))
    padding = section.integer("padding", size - 1, least=0)
    if padding > 2 * (size - 1):
        raise section.error(f"expected at most {2 * (size - 1)} for size {size}", "padding")
    return nodes.Pool(_window(section, size, padding), average), (context.previous,)


def _upsample(section: Section, context: Context) -> _Parsed:
    layer = nodes.Upsample(section.integer("stride", 2), section.number("scale", 1))
    return layer, (context.previous,)


def _route(section: Section, context: Context) -> _Parsed:
    groups, group_id = section.integer("groups", 1), section.integer("group_id", 0, least=0)
    if group_id >= groups:
        raise section.error(f"expected less than groups, which is {groups}", "group_id")
    return Route(groups, group_id), context.references(section, "layers")


def _shortcut(section: Section, context: Context) -> _Parsed:
    section.refuse("alpha", "beta", unless=1)
    for key in ("weights_type", "weights_normalization"):
        if section.text(key) not in (None, "none"):
            raise section.error("weighted shortcuts are not supported", key)
    sources = context.previous, *context.references(section, "from")
    return nodes.Add(_activation(section)), sources


def _multiply(section: Section, context: Context) -> _Parsed:
    broadcast: tuple[str, ...] = ()
    if section.name == "scale_channels":
        broadcast = ("channels",) if section.flag("scale_wh") else ("height", "width")
    activation = _activation(section)
    if activation in ("swish", "mish"):
        raise section.error("Darknet has no such activation in this section", "activation")
    sources = context.previous, *context.references(section, "from", single=True)
    return nodes.Multiply(broadcast, activation), sources


def _reorg(section: Section, context: Context) -> _Parsed:
    section.refuse("reverse", "flatten", "extra")
    return nodes.Reorg(section.integer("stride", 1), section.name == "reorg"), (context.previous,)


def _reader_without_keys(operation: Operation) -> Callable[[Section, Context], _Parsed]:
    return lambda _, context: (operation, (context.previous,))


_READERS: dict[str, Callable[[Section, Context], _Parsed]] = {
    **dict.fromkeys(("convolutional", "conv"), _convolution),
    **dict.fromkeys(("maxpool", "max"), partial(_pool, average=False)),
    **dict.fromkeys(("local_avgpool", "local_avg"), partial(_pool, average=True)),
    **dict.fromkeys(("avgpool", "avg"), _reader_without_keys(nodes.GlobalAverage())),
    **dict.fromkeys(("dropout", "empty", "silence"), _reader_without_keys(nodes.Add())),
    **dict.fromkeys(("sam", "scale_channels"), _multiply),
    **dict.fromkeys(("reorg", "reorg3d"), _reorg),
    "upsample": _upsample,
    "route": _route,
    "shortcut": _shortcut,
}


def read_layer(section: Section, context: Context) -> Layer:
    if section.name not in _READERS:
        classifier = section.name in ("softmax", "soft", "cost")
        hint = ". It belongs to a classifier, and fastdet runs detectors" if classifier else ""
        raise section.error(f"this section is not supported{hint}")
    section.refuse("dontload", "dontloadscales", "numload")
    layer = Layer(section, *_READERS[section.name](section, context))
    section.warn_of_unused(_TRAINING_KEYS)
    return layer
