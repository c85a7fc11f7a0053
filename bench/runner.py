"""Running a stage's rows in processes that are replaced when they crash or hang.

This process imports neither PyTorch nor fastdet, so no fault of theirs can stop it.
"""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from math import inf
from multiprocessing import Pipe
from time import monotonic

from bench.figures import figure_text
from bench.stages import EMULATOR
from bench.store import CRASHED, FAILED, HUNG, NOT_REACHED, PASSED, SKIPPED, is_test
from tests.paths import ROOT

_MOST_PROCESSES = 8
_POLL_SECONDS = 0.2
_SECONDS_TO_EXIT = 5
_LONGEST_REASON = 300


def environment():
    paths = filter(None, [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")])
    # Plugins that happen to be installed would only add start-up time and ways to fail.
    ours = {"PYTHONPATH": os.pathsep.join(paths), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return os.environ | ours | {"PYTHONUNBUFFERED": "1"}


class StageRun:
    """One pass over the rows of a stage that have not yet passed."""

    def __init__(self, stage, store, scratch, words=(), root=ROOT):
        """`words` are further options for pytest."""
        self._stage, self._store, self._words, self._root = stage, store, words, root
        self._environment = environment() | {"FASTDET_BENCH_SCRATCH": str(scratch)}
        self._processes = 1
        if stage.parallel:
            self._processes = min(_MOST_PROCESSES, store.run["threads"])
            self._environment["OMP_NUM_THREADS"] = str(store.run["threads"] // self._processes)
        self._compile_seconds = stage.compile_seconds
        self._collected, self._tried = {}, set()
        self._stopped = threading.Event()

    def run(self, deadline):
        """Returns the ids of the rows that belong to this pass."""
        name, self._deadline = self._stage.name, min(deadline, monotonic() + self._stage.seconds)
        self._store.begin(name)
        if not self._paths():
            self._finish(name, SKIPPED, "none of its files exists")
        with ThreadPoolExecutor(self._processes) as pool:
            try:
                list(pool.map(self._run_share, range(self._processes)))
            finally:
                self._stopped.set()  # On Ctrl-C, this makes each thread end its process.
        return list(dict.fromkeys([*self._collected, *sorted(self._tried)]))

    def _paths(self):
        return [x for x in self._stage.paths if x not in self._tried and (self._root / x).exists()]

    def _run_share(self, share):
        while self._paths() and self._stage.name not in self._tried and not self._stopped.is_set():
            if self._collected and (monotonic() > self._deadline or not self._next_rows(share)):
                return
            with self._worker() as (process, pipe):
                if not self._follow(process, pipe, share):
                    return

    def _next_rows(self, share):
        """The rows for one process. Those that failed in an earlier run come last."""
        groups = {}
        for row_id, row in list(self._collected.items())[share :: self._processes]:
            outcome = self._store.rows[row_id]["outcome"]
            over_budget = row["compiles"] and self._compile_seconds <= 0
            if not (outcome == PASSED or row_id in self._tried or over_budget):
                contender = row["contender"].partition(":")[0] * self._stage.isolated
                key = outcome not in (NOT_REACHED, SKIPPED), row["compiles"], contender
                groups.setdefault(key, []).append(row_id)
        return groups[min(groups, key=lambda key: key[:2])] if groups else []

    @contextmanager
    def _worker(self):
        stage, (pipe, far_end) = self._stage, Pipe()
        command = [
            *[EMULATOR] * stage.emulated,
            sys.executable, "-m", "pytest", *self._paths(), *stage.options,
            "-p", "pytest_benchmark.plugin", "--benchmark-min-rounds=3",
            f"--benchmark-max-time={0.25 if self._store.run['gpu'] else 0.4}", *self._words,
            *(f"--ignore={row_id}" for row_id in self._tried.copy() if not is_test(row_id)),
            "-p", "bench.worker", f"--runner-fd={far_end.fileno()}", "-p", "no:cacheprovider",
            "--continue-on-collection-errors", "-q", "--no-summary", "--tb=short", "--color=no",
            # This leaves the stacks of a hung row in the log.
            "-o", f"faulthandler_timeout={0.9 * stage.row_seconds}",
        ]  # fmt: skip
        with far_end, self._store.log_path.open("ab") as log:
            process = subprocess.Popen(
                command, cwd=self._root, env=self._environment, stdin=subprocess.DEVNULL,
                stdout=log, stderr=log, pass_fds=[far_end.fileno()], process_group=0,
            )  # fmt: skip
        try:
            yield process, pipe
        finally:
            pipe.close()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # With whatever its rows have started.
            with suppress(subprocess.TimeoutExpired):  # A stuck driver can delay even that.
                process.wait(_SECONDS_TO_EXIT)

    def _follow(self, process, pipe, share):
        """Save what one process reports, until it ends. Returns whether to start another."""
        current, waiting, since = self._stage.name, None, monotonic()
        while waiting != set():
            compiles = self._collected.get(current, {}).get("compiles")
            cut_off = min(self._deadline, since + self._compile_seconds if compiles else inf)
            hung = since + self._stage.row_seconds
            message = self._receive(process, pipe, min(cut_off, hung))
            seconds, since = monotonic() - since, monotonic()
            self._compile_seconds -= seconds if compiles else 0
            match message:
                case "started", row_id:
                    current = row_id or self._stage.name
                case "collected", rows:
                    contenders = {row_id: row["contender"] for row_id, row in rows.items()}
                    self._store.expect(self._stage.name, contenders)
                    self._collected = rows
                    current, waiting = self._stage.name, set(self._next_rows(share))
                    with suppress(ConnectionError):  # Reading will show that it died.
                        pipe.send(waiting)
                case "finished", row_id, result:
                    self._finish(row_id, **result, seconds=round(seconds, 1))
                    current = None if waiting else self._stage.name
                    waiting = waiting and waiting - {row_id}
                case _ if current is None:
                    return True
                case "late" if cut_off < hung or self._stopped.is_set():
                    row_id = current if is_test(current) else self._stage.name
                    if is_test(row_id) or not self._collected:
                        self._finish(row_id, NOT_REACHED, "cut off")
                    return bool(compiles)
                case "late":
                    self._finish(current, HUNG, f"stopped after {seconds:.0f} s")
                    return True
                case "ended":
                    self._finish(current, *_ending(process))
                    return True
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_EXIT)
        return bool(self._collected)

    def _receive(self, process, pipe, until):
        """A message, "ended" or "late". A row's child may hold the pipe open after a crash."""
        with suppress(EOFError, ConnectionError):
            while monotonic() < until and not self._stopped.is_set():
                ended = process.poll() is not None
                if pipe.poll(_POLL_SECONDS):
                    return pipe.recv()
                if ended:
                    break
            else:
                return "late"
        return "ended"

    def _finish(self, row_id, outcome, reason="", details="", figures=(), seconds=None):
        if row_id in self._tried:  # Every process meets a file that does not import.
            return
        self._tried.add(row_id)
        reason = " ".join(reason.replace(f"{self._root}{os.sep}", "").split())[:_LONGEST_REASON]
        found = {"reason": reason, "seconds": seconds, "figures": figures}
        self._store.put(self._stage.name, row_id, outcome, **found)
        if outcome not in (PASSED, SKIPPED):
            self._store.log(f"\n=== {outcome}: {row_id}\n{details or reason}")
            print(f"  {outcome}: {row_id}: {reason}", flush=True)
        for figure in figures:
            print(f"  {figure_text(figure)}", flush=True)


def _ending(process):
    """The outcome and the reason, for a process that ended before its time."""
    with suppress(subprocess.TimeoutExpired):
        if (status := process.wait(_SECONDS_TO_EXIT)) < 0:
            return CRASHED, signal.strsignal(-status)
    return FAILED, f"the process ended with status {process.returncode}; see log.txt"
