"""The benchmarks' options, and the fixtures through which they time calls and record figures."""

import os
import timeit
from functools import cache
from pathlib import Path

import cv2
import pytest
import torch

from bench.cases import OPTIONS, any_given, with_options
from bench.figures import figure_text
from bench.inputs import DEVICE

# On a GPU: compiling, recording a graph, and its first replay.
_WARM_UPS = 3 if DEVICE.type == "cuda" else 1


def pytest_addoption(parser):
    for name, settings in OPTIONS.items():
        parser.getgroup("fastdet", "fastdet's ops").addoption(f"--{name}", **settings)


def pytest_configure(config):
    config.addinivalue_line("markers", "compiles: waits for torch.compile, so it runs last")
    config.addinivalue_line("markers", "cases(fields, cases): shapes, and what options may change")
    # Its ten columns do not fit a terminal.
    config.option.benchmark_columns = config.option.benchmark_columns or ["median", "iqr", "rounds"]
    if config.option.pictures and not config.option.model:
        raise pytest.UsageError("--pictures needs --model")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("cases"):
        fields, cases = marker.args
        cases = with_options(cases, fields.split(), vars(metafunc.config.option))
        metafunc.parametrize("case", cases, ids=str)


def pytest_ignore_collect(collection_path, config):
    """With any of our options, only the ops run."""
    if collection_path.match("bench_*.py") and any_given(vars(config.option)):
        return collection_path.name != "bench_ops.py"


def pytest_collection_modifyitems(config, items):
    if ops := config.option.op:
        items[:] = [item for item in items if item.originalname.removeprefix("test_") in ops]
    # Rows of one case become neighbours, so that they share its input and the machine's mood.
    places = {}
    items.sort(key=lambda item: places.setdefault(_group_of(item), len(places)))


def _group_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return item.function, *(str(x) for name, x in parameters.items() if name != "contender")


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    """What pytest-benchmark's tables have no column for: rates, bytes and other figures."""
    for report in terminalreporter.getreports("passed"):
        for name, figure in report.user_properties:
            if name == "figure":
                terminalreporter.write_line(figure_text(figure))


def _until_finished(function):
    def finished():
        function()
        torch.cuda.synchronize()

    return finished if DEVICE.type == "cuda" else function


@cache
def _seconds_of_a_copy(moved):
    """The best time of a copy that reads and writes so many bytes, half each."""
    source = torch.ones(moved // 2, dtype=torch.uint8, device=DEVICE)
    target = torch.empty_like(source)
    return min(timeit.repeat(_until_finished(lambda: target.copy_(source)), number=1, repeat=9))


@pytest.fixture
def note(record_property):
    def note(table, case, contender, value=None, **more):
        """Record a figure that is not the time of a call."""
        figure = {"table": table, "case": str(case), "contender": contender, **more}
        record_property("figure", figure if value is None else figure | {"value": float(value)})

    return note


@pytest.fixture
def race(benchmark, note):
    def race(table, case, contender, call, *, rounds=None, warm=False, frames=None, moved=None):
        """Time `call` until the device has finished. It is None for a peer that is not installed.

        Args:
            rounds: For a slow call: so many, whatever pytest-benchmark's options say.
            warm: The row has made the call already, so those rounds need no warm-up.
            frames: How many the call handles, if its figure is a rate.
            moved: The bytes of the op's inputs and outputs.
        """
        extra = {"frames": frames} if frames else {}
        if call is None:
            note(table, case, contender, **extra)
            pytest.skip("a peer is not installed")
        benchmark.group, call = f"{table}: {case}", _until_finished(call)
        if rounds:
            benchmark.pedantic(call, rounds=rounds, warmup_rounds=int(not warm))
        else:
            for _ in range(_WARM_UPS):
                call()
            benchmark(call)
        if benchmark.disabled:
            return
        stats = benchmark.stats.stats
        if moved:
            extra["bytes_per_second"] = round(moved / stats.median)
            extra["share_of_copy"] = round(_seconds_of_a_copy(moved) / stats.median, 6)
        benchmark.extra_info.update(extra, contender=contender)
        median, *quartiles = (float(f"{x:.5g}") for x in (stats.median, stats.q1, stats.q3))
        times = {"seconds": median, "quartiles": quartiles, "rounds": stats.rounds}
        note(table, case, contender, **times, **extra)

    return race


@pytest.fixture
def threads(request):
    """Limits PyTorch and OpenCV, and so fastdet and its peers, to the row's number of threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(request.param), cv2.setNumThreads(request.param)
    yield request.param
    torch.set_num_threads(before), cv2.setNumThreads(before)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """For models and videos that are slow to make. All the processes of a run share it."""
    return Path(os.environ.get("FASTDET_BENCH_SCRATCH") or tmp_path_factory.mktemp("models"))
