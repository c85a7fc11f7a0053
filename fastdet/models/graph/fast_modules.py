"""The 3x3 convolutions of any PyTorch module, on the CPU's Winograd kernels."""

import copy
import threading

import torch
from torch import Tensor, nn

from fastdet.backends.cpu.program import CpuProgram
from fastdet.backends.cpu.weights import best_method
from fastdet.graph.graph import GraphBuilder
from fastdet.graph.nodes import Convolution, Shape, Window
from fastdet.graph.program import IMAGE
from fastdet.threads import openmp
from fastdet_kernels.cpu.codegen.vectors import INSTRUCTION_SET
from fastdet_kernels.cpu.network.winograd import SCHEMES

_FEWEST_PRODUCTS = 20_000_000  # In one image. Below this, Python takes longer than is saved.
_FEWEST_CHANNELS = 32  # With fewer, or twice that at stride 2, oneDNN is as fast.


def with_fast_convolutions(module: nn.Module) -> nn.Module:
    """A copy of `module` whose 3x3 convolutions are faster, for inference in fp32 on a CPU."""
    return speed_up_convolutions(copy.deepcopy(module))


def speed_up_convolutions(module: nn.Module) -> nn.Module:
    """As `with_fast_convolutions`, but it changes `module` itself."""
    openmp.survive_forks()
    for part in module.modules():
        if type(part) is nn.Conv2d and INSTRUCTION_SET and _is_suitable(part):
            part.__class__ = _FastConv2d  # It keeps its names, hooks and attributes.
            vars(part)["_kernel"] = _Kernel()
    return module


def _is_suitable(conv: nn.Conv2d) -> bool:
    form = conv.kernel_size, conv.dilation, conv.groups, conv.padding_mode
    pads_by_numbers = isinstance(conv.padding, tuple)
    keeps_weights = isinstance(conv.weight, nn.Parameter)  # Some hooks make new ones for each call.
    is_wide = conv.in_channels >= _FEWEST_CHANNELS * max(conv.stride)
    return form == ((3, 3), (1, 1), 1, "zeros") and pads_by_numbers and keeps_weights and is_wide


class _Kernel:
    """One convolution's program. Copies of a module share it, as they may share its weights."""

    def __init__(self) -> None:
        self._last: tuple[object, CpuProgram] | None = None
        self._making = threading.Lock()

    def __deepcopy__(self, _: object) -> "_Kernel":
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Kernel, ()

    def program(self, conv: nn.Conv2d, window: Window, source: Shape) -> CpuProgram:
        """The weights are packed again if they have changed."""
        tensors = [x for x in (conv.weight, conv.bias) if x is not None]
        state = window, [(x.data_ptr(), x.is_inference() or x._version) for x in tensors]
        with self._making:
            if self._last is None or self._last[0] != state:
                self._held = [x.detach() for x in tensors]  # So that no other gets their address.
                weight, bias, *_ = *self._held, conv.weight.new_zeros(conv.out_channels)
                builder = GraphBuilder(source)
                head = builder.add(Convolution(weight, bias, window), IMAGE)
                self._last = state, CpuProgram(builder.graph([head]))
            return self._last[1]


class _FastConv2d(nn.Conv2d):
    """Whatever the kernels cannot do, or would do no faster, is still PyTorch's."""

    _kernel: _Kernel

    def forward(self, input: Tensor) -> Tensor:
        above, beside = map(int, self.padding)
        window = Window(3, (self.stride[0], self.stride[1]), (above, beside, above, beside))
        if not (self._is_plain_inference(input) and _is_faster(self.weight, window, input)):
            return super().forward(input)
        with openmp.sharing_threads():
            program = self._kernel.program(self, window, Shape(*input.shape[1:]))
            [output] = program(input.contiguous(memory_format=torch.channels_last))
        # As in PyTorch. The module's own code may rely on it, in a `view`.
        is_planar = input.stride(1) != 1 and self.weight.stride(1) != 1
        layout = torch.contiguous_format if is_planar else torch.channels_last
        return output.contiguous(memory_format=layout)

    def _is_plain_inference(self, x: Tensor) -> bool:
        if type(x) is not Tensor or torch.compiler.is_compiling() or torch._C._is_tracing():
            return False
        needs_gradients = torch.is_grad_enabled() and any(
            y.requires_grad for y in (x, *self.parameters())
        )
        in_fp32 = x.dtype is self.weight.dtype is torch.float32
        is_special = needs_gradients or torch.is_autocast_enabled("cpu")
        return x.is_cpu and x.ndim == 4 and in_fp32 and not is_special


def _is_faster(kernel: Tensor, window: Window, x: Tensor) -> bool:
    output = Shape(len(kernel), *window.slide(*x.shape[2:]))
    products = max(output.height, 0) * max(output.width, 0) * kernel.numel()
    return products >= _FEWEST_PRODUCTS and best_method(x.shape[1], window, output).kind in SCHEMES
