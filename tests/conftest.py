import hashlib
import os
import sys
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.paths import ROOT, SHARED

# The reference data has a stand-in driver that runs the compiled kernels on CPU tensors.
COMPILED = torch.cuda.is_available() or "ptx_emulator" in sys.modules
if not COMPILED:
    os.environ["TRITON_INTERPRET"] = "1"

# Without a GPU, test_pretend_gpu.py runs that folder in a process that has a pretend one.
# That takes minutes, so it runs only when it is named, as .ci/run does.
collect_ignore = ["test_pretend_gpu.py", *([] if torch.cuda.is_available() else ["gpu"])]

# Numba misses an edit to a function in another file, so its cache follows all that it compiles.
_files = sorted(x for x in (ROOT / "kernels").rglob("*.py") if x.parent.name != "gpu")
_source = b"".join(path.read_bytes() for path in _files)
_cache = Path(tempfile.gettempdir(), f"fastdet-numba-{hashlib.sha1(_source).hexdigest()[:12]}")
os.environ["NUMBA_CACHE_DIR"] = str(_cache)

# For the tests that start Python again.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")])
)

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already fill the cores.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path_factory):
    """Only a test's own server may be asked, and the user's models are left alone."""
    monkeypatch.setenv("FASTDET_MODELS", str(tmp_path_factory.getbasetemp() / "no models"))
    if not find_spec("pooch"):  # Then nothing can download.
        return
    from fastdet import downloads

    def on_loopback(download, path, real=downloads._download):
        assert download.url.startswith("http://127.0.0.1:")
        real(download, path)

    monkeypatch.setattr(downloads, "_download", on_loopback)


@pytest.fixture(autouse=True)
def usual_priority():
    """As root, the AV1 encoder makes its caller a real-time thread, which starves other tests."""
    yield
    if hasattr(os, "sched_getscheduler") and os.sched_getscheduler(0) == os.SCHED_FIFO:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@pytest.fixture
def kernel_constants(monkeypatch):
    """Sets constants in a module of the Triton kernels, and drops the plans that hold others."""
    forget_plans = pytest.importorskip("fastdet_kernels.gpu.plans").forget_plans

    def change(module, **constants):
        for name, value in constants.items():
            monkeypatch.setattr(import_module(f"fastdet_kernels.gpu.{module}"), name, value)
        forget_plans()

    yield change
    forget_plans()


@pytest.fixture
def few_programs(kernel_constants):
    """The interpreter's time goes by the number of programs and steps, even idle ones."""
    if not COMPILED:
        kernel_constants("suppress", _STRIP=import_module("triton.language").constexpr(32))
        kernel_constants("launch", _PROGRAMS=12)
        kernel_constants("preprocess", _TILE_ROWS=128, _TILE_COLUMNS=128)


@pytest.fixture(params=["torch", pytest.param("triton", marks=pytest.mark.gpu)])
def backend(request):
    """Each backend in turn. A "triton" test fails if it reaches the portable kernels."""
    if request.param == "triton":
        pytest.importorskip("triton")
        from fastdet_kernels import cpu

        monkeypatch = request.getfixturevalue("monkeypatch")
        for name in cpu.__all__:
            monkeypatch.setattr(cpu, name, None)
        request.getfixturevalue("few_programs")
    return request.param


@pytest.fixture
def device(backend):
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


@pytest.fixture
def at_full_speed(backend):
    if backend == "triton" and not COMPILED:
        pytest.skip("too large for Triton's interpreter; runs as compiled code")


@pytest.fixture
def small_panels(backend, request):
    """Bring several runs and several panels within the interpreter's reach."""
    if backend == "triton":
        change = request.getfixturevalue("kernel_constants")
        change("order", RUN=64)
        change("detection", PANEL=256, LONE_PANEL=0)
        change("nms", MOST_IN_ONE_LAUNCH=0)


@pytest.fixture
def small_buffers(backend, request):
    """Make a few hundred candidates overflow their buffer, and take several rounds."""
    if backend == "triton":
        change = request.getfixturevalue("kernel_constants")
        change("detection", FEWEST_KEYS=0, KEYS_PER_SLOT=0, ROUND_SIZE=200)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip(f"needs the recorded answers and trained models in {SHARED}")
    return SHARED


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A working folder with squares.cfg in it."""
    from tests.models.builders import write_square_finder

    monkeypatch.chdir(tmp_path)
    write_square_finder(tmp_path)
