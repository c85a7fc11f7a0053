"""A job on a Ray cluster. Ray places each share, and runs it again if its worker or node dies."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fastdet.files import OnFailure
from fastdet.interrupts import stop_if_interrupted
from fastdet.jobs.shares import Job, Share, ShareResult, Shares, run_share
from fastdet.jobs.sources import JobSource
from fastdet.jobs.tally import Tally
from fastdet_kernels.errors import FastdetError

_CORES_PER_CPU_WORKER = 4
_SECONDS_TO_STOP = 10


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Connect to a Ray cluster. The address "local" starts one that lasts as long as the block."""
    if not find_spec("ray"):
        raise FastdetError("--ray needs Ray. Run: pip install ray")
    if address == "local":  # Ray reads these when imported. The second keeps it on loopback.
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    try:
        if address == "local":
            with _without_api_server():
                ray.init("local", include_dashboard=False, object_store_memory=2**27, **quiet)
        else:
            ray.init(address, **quiet)
    except (OSError, RuntimeError, ValueError) as error:
        raise FastdetError(f"--ray {address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _without_api_server() -> Iterator[None]:
    """Without a dashboard, Ray's API server only asks cloud metadata addresses where it runs.

    Ray has no setting that leaves it out.
    """
    from ray._private.node import Node

    node: Any = Node
    usual, node.start_api_server = node.start_api_server, lambda *_, **__: None
    try:
        yield
    finally:
        node.start_api_server = usual


def cluster_device(device: str) -> str:
    import ray

    has_gpus = bool(ray.cluster_resources().get("GPU"))
    if device not in ("auto", "cpu", *["cuda"] * has_gpus):
        raise FastdetError(
            f"device: with --ray, expected auto, cpu, or cuda if there is a GPU, got {device!r}"
        )
    return "cuda" if has_gpus and device != "cpu" else "cpu"


class _Board:
    """A Ray actor to which each running share posts its latest tally, for the progress bar."""

    def __init__(self) -> None:
        self._tallies: dict[int, Tally] = {}

    def post(self, key: int, tally: Tally) -> None:
        self._tallies[key] = tally

    def take(self) -> dict[int, Tally]:
        tallies, self._tallies = self._tallies, {}
        return tallies


def _work(
    job: Job, device: str, folder: Path, board: Any, key: int, share: Share
) -> ShareResult | FastdetError:
    with suppress(FileNotFoundError):  # Only relative paths need it.
        os.chdir(folder)
    try:
        return run_share(job, device, share, lambda tally: board.post.remote(key, tally))
    except FastdetError as error:
        return error


def _resources(device: str) -> tuple[int, dict[str, int]]:
    """How many workers the cluster has room for, and the Ray resources that each one takes."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if device == "cuda":
        nodes = [node for node in nodes if node.get("GPU")]
        cores = min(int(node.get("CPU", 0) // node["GPU"]) for node in nodes)
        return int(sum(node["GPU"] for node in nodes)), {"num_gpus": 1, "num_cpus": cores}
    sizes = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1] or [1]
    cores = min(_CORES_PER_CPU_WORKER, *sizes)
    return sum(size // cores for size in sizes), {"num_cpus": cores}


def run_on_cluster(
    job: Job,
    sources: Sequence[JobSource],
    device: str,
    on_failure: OnFailure,
    update: Callable[[Tally], None],
) -> None:
    import ray
    from ray.exceptions import RayError, RayTaskError

    workers, resources = _resources(device)
    decoders = job.run_options.decoders(resources["num_cpus"], device == "cuda")
    shares, stored = Shares(job, sources, workers, decoders, on_failure), ray.put(job)
    board: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_Board).remote()
    # max_calls=0 keeps a worker, and its loaded model, from one share to the next.
    task: Any = ray.remote(max_retries=3, max_calls=0, **resources)(_work)
    running: dict[Any, int] = {}
    submitted: list[Share] = []
    try:
        while shares.waiting or running:
            stop_if_interrupted()
            while shares.waiting:
                key, share = len(submitted), shares.waiting.popleft()
                running[task.remote(stored, device, Path.cwd(), board, key, share)] = key
                submitted.append(share)
            for reference in ray.wait(list(running), timeout=0.25)[0]:
                key = running.pop(reference)
                try:
                    result = ray.get(reference)
                except RayTaskError as error:
                    raise FastdetError(f"a Ray worker failed: {error.cause!r}") from error
                except RayError:
                    shares.crashed(key, submitted[key])
                    continue
                if isinstance(result, FastdetError):
                    raise result
                shares.finished(key, submitted[key], result)
            unfinished = set(running.values())
            shares.running |= {
                k: x for k, x in ray.get(board.take.remote()).items() if k in unfinished
            }
            update(shares.tally)
    finally:
        for reference in running:
            ray.cancel(reference)
        if running:
            ray.wait(list(running), num_returns=len(running), timeout=_SECONDS_TO_STOP)
