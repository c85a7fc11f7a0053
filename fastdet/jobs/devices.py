"""A job on several devices of one machine, with a process for each."""

import multiprocessing
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import cast

import torch

from fastdet.files import OnFailure
from fastdet.interrupts import stop_if_interrupted
from fastdet.jobs.shares import Job, Share, ShareResult, Shares, run_share
from fastdet.jobs.sources import JobSource
from fastdet.jobs.tally import Tally
from fastdet.threads.cores import usable_cores
from fastdet_kernels.errors import FastdetError

_SECONDS_TO_STOP = 10
_SECONDS_BETWEEN_CHECKS = 0.2


def _serve(device: str, threads: int, parent: Connection) -> None:
    # Ctrl-C is the parent's. When it hangs up, or dies, the next update fails and ends the share.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(threads)
    with suppress(EOFError, ConnectionError):
        try:
            while True:
                job, share = parent.recv()
                parent.send(run_share(job, device, share, parent.send))
        except FastdetError as error:
            parent.send(error)


def _start_deaf_to_ctrl_c(process: BaseProcess) -> None:
    """Start a worker with Ctrl-C blocked, so that it ignores one even while it imports PyTorch."""
    if not hasattr(signal, "pthread_sigmask"):
        return process.start()
    resource_tracker.ensure_running()  # Its first start would unblock the signal.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def run_on_devices(
    job: Job,
    sources: Sequence[JobSource],
    devices: Sequence[str],
    on_failure: OnFailure,
    update: Callable[[Tally], None],
) -> None:
    decoders = job.run_options.decoders(usable_cores() // len(devices), devices[0] != "cpu")
    shares = Shares(job, sources, len(devices), decoders, on_failure)
    context = multiprocessing.get_context("spawn")
    threads = max(1, min(torch.get_num_threads(), usable_cores()) // len(devices))
    unused, processes = list(devices), []
    busy: dict[Connection, tuple[str, Share]] = {}

    def assign(pipe: Connection, device: str) -> None:
        busy[pipe] = device, shares.waiting.popleft()
        with suppress(ConnectionError):  # Reading will show that it died.
            pipe.send((job, busy[pipe][1]))

    try:
        while shares.waiting or busy:
            stop_if_interrupted()
            while shares.waiting and unused:
                device, (pipe, far_end) = unused.pop(0), context.Pipe()
                process = context.Process(target=_serve, args=(device, threads, far_end))
                _start_deaf_to_ctrl_c(process)
                processes.append(process)
                far_end.close()
                assign(pipe, device)
            for pipe in cast(list[Connection], wait(list(busy), _SECONDS_BETWEEN_CHECKS)):
                message = None
                with suppress(EOFError, ConnectionError):
                    message = pipe.recv()
                if isinstance(message, FastdetError):
                    raise message
                if isinstance(message, Tally):
                    shares.running[pipe] = message
                    continue
                device, share = busy.pop(pipe)
                if isinstance(message, ShareResult):
                    shares.finished(pipe, share, message)
                else:
                    shares.crashed(pipe, share)
                if message and shares.waiting:
                    assign(pipe, device)
                else:
                    pipe.close()
                    unused.append(device)
            update(shares.tally)
    finally:
        for pipe in busy:
            pipe.close()
        for process in processes if busy else ():
            process.terminate()  # It stops at its next safe point.
        for process in processes:
            process.join(_SECONDS_TO_STOP)
            process.kill()
