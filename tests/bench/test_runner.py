"""The runner, on toy rows that import neither PyTorch nor fastdet."""

import json
import math
import os
import re
import textwrap

import psutil
import pytest

from bench import __main__ as command
from bench import machine
from bench.runner import StageRun
from bench.stages import STAGES, Stage, reason_to_skip
from bench.store import Store
from tests.paths import ROOT

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the runner uses process groups")
RUN = {"gpu": None, "cpu": "Toy", "threads": 2, "source": "abc"}
HEADER = """
import json, os, signal, subprocess, sys, time, types, pathlib, pytest

@pytest.fixture(autouse=True)
def note(request):
    with open("calls", "a") as file:
        print(request.node.name, os.getpid(), file=file)
"""


@pytest.fixture
def toy(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = compiles\n")

    def toy(*sources, keywords="", run=RUN, **settings):
        """Runs a stage with a file for each source. Returns the saved rows by their short names."""
        paths = [f"test_{number}.py" for number in range(len(sources))]
        for path, source in zip(paths, sources, strict=True):
            (tmp_path / path).write_text(HEADER + textwrap.dedent(source))
        stage, store = Stage("toy", tuple(paths), **settings), Store(tmp_path / "out", run)
        StageRun(stage, store, tmp_path, ["-k", keywords], root=tmp_path).run(math.inf)
        rows = json.loads(store.path.read_text())["rows"]
        return {row_id.rpartition("::test_")[2]: row for row_id, row in rows.items()}

    return toy


def outcomes(rows):
    return {name: row["outcome"] for name, row in rows.items()}


def calls(folder):
    """The rows that began, in order, each with its process."""
    lines = map(str.split, (folder / "calls").read_text().splitlines())
    return [(name.removeprefix("test_"), int(pid)) for name, pid in lines]


def test_each_fault_costs_only_its_own_rows(toy, tmp_path):
    faults = """
        def test_first(record_property):
            record_property("figure", {"table": "t", "case": "c", "contender": "x", "value": 7})
        def test_segfault():
            import resource
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.kill(os.getpid(), signal.SIGSEGV)
        def test_exit(): os._exit(0)
        def test_wrong(): assert 1 == 2
        def test_optional(): pytest.importorskip("absent_peer")
        def test_poison():
            def synchronize(): raise RuntimeError("illegal memory access")
            cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
            sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
        def test_last(): assert "torch" not in sys.modules
    """
    rows = toy("import absent_package", "os.kill(os.getpid(), signal.SIGKILL)", faults)
    assert outcomes(rows) == {
        "test_0.py": "failed", "test_1.py": "crashed", "first": "passed", "segfault": "crashed",
        "exit": "failed", "wrong": "failed", "optional": "skipped", "poison": "failed",
        "last": "passed",
    }  # fmt: skip
    assert rows["first"]["figures"][0]["value"] == 7
    assert "absent_package" in rows["test_0.py"]["reason"]
    assert "illegal memory access" in rows["poison"]["reason"]
    assert "assert 1 == 2" in (tmp_path / "out/log.txt").read_text()


def test_a_hung_row_is_stopped_with_its_children(toy, tmp_path, monkeypatch):
    source = """
        def test_hang():
            print("child", subprocess.Popen(["sleep", "600"]).pid, flush=True)
            time.sleep(600)
        def test_next(): pass
    """
    log = tmp_path / "out/log.txt"

    def clock():
        """It stands still until the row has its child and pytest has logged the stacks."""
        text = log.read_text() if log.exists() else ""
        return 10.0 * ("child " in text and "Timeout" in text)

    monkeypatch.setattr("bench.runner.monotonic", clock)
    rows = toy(source, row_seconds=0.5, options=("--capture=no",))
    assert outcomes(rows) == {"hang": "hung", "next": "passed"}
    child = int(re.search(r"child (\d+)", log.read_text())[1])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_the_deadline_keeps_what_is_done_and_a_rerun_does_the_rest(toy, tmp_path, monkeypatch):
    source = """
        def test_done(): pass
        def test_wrong(): assert os.path.exists("late")
        def test_slow():
            if not os.path.exists("late"):
                while "failed" not in pathlib.Path("out/results.json").read_text():
                    time.sleep(0.01)
                pathlib.Path("late").touch()
                time.sleep(600)
        def test_left(): pass
    """
    monkeypatch.setattr("bench.runner.monotonic", lambda: 100.0 * (tmp_path / "late").exists())
    assert outcomes(toy(source, seconds=50)) == {
        "done": "passed", "wrong": "failed", "slow": "not reached", "left": "not reached",
    }  # fmt: skip
    (tmp_path / "calls").unlink()
    assert set(outcomes(toy(source)).values()) == {"passed"}
    assert [name for name, _ in calls(tmp_path)] == ["slow", "left", "wrong"]


def test_compiles_run_last_and_within_their_budget(toy, tmp_path):
    source = """
        @pytest.mark.compiles
        @pytest.mark.parametrize("n", [0, 1])
        def test_compile(n): time.sleep(600)
        def test_plain(): pass
    """
    rows = toy(source, compile_seconds=0.3)
    assert list(outcomes(rows).values()) == ["not reached", "not reached", "passed"]
    assert [name for name, _ in calls(tmp_path)] in (["plain", "compile[0]"], ["plain"])


def test_isolated_contenders_share_no_process(toy, tmp_path):
    source = """
        @pytest.mark.parametrize("contender", ["ours", "best:a", "best:b"])
        @pytest.mark.parametrize("case", [1, 2])
        def test_race(case, contender): pass
    """
    toy(source, isolated=True)
    pairs = {("best" in name, pid) for name, pid in calls(tmp_path)}
    assert len(calls(tmp_path)) == 6
    assert len(pairs) == len({pid for _, pid in pairs}) == 2


def test_parallel_processes_run_each_chosen_row_once(toy, tmp_path):
    source = """
        @pytest.mark.parametrize("n", range(7))
        def test_row(n): n == 2 and os._exit(3)
    """
    rows = toy(source, parallel=True, keywords="not 6")
    assert sorted(name for name, _ in calls(tmp_path)) == [f"row[{n}]" for n in range(6)]
    assert [name for name, row in rows.items() if row["outcome"] != "passed"] == ["row[2]"]


def test_a_stage_that_cannot_start_says_so_until_it_can(toy):
    source = "def test_row(): pass"
    assert outcomes(toy(source, keywords="and and")) == {"toy": "failed"}
    assert outcomes(toy(source)) == {"row": "passed"}


@pytest.mark.parametrize("change", [{"gpu": "Another"}, {"source": "def"}])
def test_figures_of_other_hardware_or_code_are_moved_aside(tmp_path, change):
    Store(tmp_path, RUN).put("toy", "a::b", "passed")
    before = (tmp_path / "results.json").read_bytes()
    assert Store(tmp_path, RUN).rows
    assert not Store(tmp_path, RUN | change).rows
    assert (tmp_path / "results-1.json").read_bytes() == before


def test_keywords_leave_out_the_gpu_tests_unless_they_are_named():
    def running(**conditions):
        return {name for name, stage in STAGES.items() if not reason_to_skip(stage, **conditions)}

    whole = running(has_gpu=True, named=False, keywords="")
    assert whole == set(STAGES) - {"emulator"}
    assert running(has_gpu=True, named=False, keywords="nms") == whole - {"tests", "sanitizer"}
    assert running(has_gpu=True, named=True, keywords="nms") == whole


def test_every_benchmark_is_in_one_stage_of_under_eight_minutes():
    paths = [ROOT / path for stage in STAGES.values() for path in stage.paths]
    assert all(paths.count(path) == 1 for path in ROOT.glob("bench/bench_*.py"))
    on_a_gpu = [stage for name, stage in STAGES.items() if name != "networks"]
    assert all(stage.seconds < 480 for stage in on_a_gpu)


def test_the_command_names_the_stages_that_it_had_no_time_for(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "describe_run", lambda commit: RUN | {"commit": commit})
    assert command.main(["video", "--out", str(tmp_path), "--minutes", "0", "--commit", "1a"]) == 1
    assert "not reached: video" in capsys.readouterr().out
    assert json.loads((tmp_path / "results.json").read_text())["runs"][0]["commit"] == "1a"


def test_the_source_digest_follows_the_product_and_needs_no_git(tmp_path):
    def digest_after_writing(name):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
        return machine.source_digest(tmp_path)

    first, second, third = map(digest_after_writing, ["fastdet/a.py", "bench/b.py", "kernels/c.py"])
    assert first == second != third
