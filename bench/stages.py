"""The stages of a run, most valuable first. A file that no stage names runs in the last one."""

from dataclasses import dataclass

from tests.paths import ROOT, SHARED

EMULATOR = SHARED / "tools/ptx/run"


@dataclass(frozen=True)
class Stage:
    """Files of rows. A row is one pytest test, which checks something or times one contender."""

    name: str
    paths: tuple[str, ...]
    options: tuple[str, ...] = ()
    """For pytest."""
    seconds: float = 450
    row_seconds: float = 120
    """A row that takes longer counts as hung."""
    compile_seconds: float = 150
    """The share of `seconds` for all rows marked `compiles`, which run last."""
    parallel: bool = False
    """Nothing is timed, so several processes share the rows."""
    isolated: bool = False
    """Each contender has its own process, since cuDNN would hand it the plans of the one before."""
    checks_gpu: bool = False
    """Unless it is named, the stage runs only on a GPU and without -k."""
    emulated: bool = False
    """The stage runs in the PTX emulator, which stands in for a GPU's driver."""


def _files(names):
    return tuple(f"bench/bench_{name}.py" for name in names.split())


_LISTED = [
    Stage("job", _files("main_job")),
    Stage("tests", ("tests",), ("-m", "gpu"), row_seconds=180, parallel=True, checks_gpu=True),
    Stage("kernels", _files("ops")),
    Stage("detectors", _files("detector"), compile_seconds=330, row_seconds=150, isolated=True),
    Stage("video", _files("video live")),
    Stage("archives", _files("long_video")),
    Stage("sanitizer", _files("sanitizer"), row_seconds=200, parallel=True, checks_gpu=True),
    Stage("networks", _files("network"), seconds=720),  # A GPU machine skips it.
    Stage("drop-ins", _files("drop_ins"), isolated=True),
    Stage("emulator", _files("emulator"), ("-p", "ptx_emulator"), emulated=True),
]
_FILES = {f"bench/{path.name}" for path in ROOT.glob("bench/bench_*.py")}
_UNLISTED = _FILES.difference(*(stage.paths for stage in _LISTED))
STAGES = {stage.name: stage for stage in [*_LISTED, Stage("others", tuple(sorted(_UNLISTED)))]}


def reason_to_skip(stage, has_gpu, named, keywords):
    """None if the stage should run."""
    if stage.checks_gpu and not named and (keywords or not has_gpu):
        return f"{'-k is given' if has_gpu else 'there is no GPU'}, and the stage was not named"
    if stage.emulated and (has_gpu or not EMULATOR.exists()):
        return "it is for a machine with no GPU, and needs the reference data's tools/ptx/run"
    return None
