"""Faults of a GPU or its software. Each takes a `setattr`, so that a child can plant it too."""

import os
import signal
import threading

import torch


def epilogue_without_bias(patch):
    from fastdet_kernels.gpu import epilogue

    real = epilogue.epilogue
    patch(epilogue, "epilogue", lambda x, bias, *rest: real(x, torch.zeros_like(bias), *rest))


def compiler_error(patch):
    from triton.runtime.errors import PTXASError
    from triton.runtime.jit import JITFunction

    def run(kernel, *arguments, real=JITFunction.run, **options):
        if "epilogue" in kernel.__name__:
            raise PTXASError("Internal Triton PTX codegen error\n`ptxas` stderr: ...")
        return real(kernel, *arguments, **options)

    patch(JITFunction, "run", run)


def crash_in_a_replay(patch):
    patch(torch.cuda.CUDAGraph, "replay", lambda _: os.kill(os.getpid(), signal.SIGSEGV))


def hang_in_the_first_kernel(patch):
    patch(torch, "ones", lambda *_, **__: threading.Event().wait())


def no_code_for_the_card(patch):
    def add(tensor, *more, real=torch.Tensor.add):
        if tensor.is_cuda:
            raise RuntimeError("CUDA error: no kernel image is available for execution\nSearch ...")
        return real(tensor, *more)

    patch(torch.Tensor, "add", add)


def full_card(patch):
    def add(*_):
        raise RuntimeError("CUDA error: out of memory")

    patch(torch.Tensor, "add", add)
