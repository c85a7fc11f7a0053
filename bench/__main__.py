"""Check and time fastdet in stages, saving each row. A rerun does the rows that have not passed."""

import argparse
import math
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path
from time import monotonic

from bench.cases import OPTIONS
from bench.machine import describe_run
from bench.runner import StageRun
from bench.stages import STAGES, reason_to_skip
from bench.store import NOT_REACHED, PASSED, SKIPPED, Store

_MOST_NAMED = 8  # Of a stage's unfinished rows, in the summary.


def parse_arguments(words):
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"by default all of: {', '.join(STAGES)}")
    add("--out", type=Path, default="build/bench", help="the results' folder (%(default)s)")
    add("-k", default="", metavar="WORDS", help="only the rows that match, as for pytest")
    add("--minutes", type=float, default=math.inf, help="stop the whole command after this long")
    add("--commit", help="the commit to record, in a copy without git")
    for name, settings in OPTIONS.items():
        add(f"--{name}", **settings)
    options = parser.parse_intermixed_args(words)
    options.shapes = [
        f"--{name}={'x'.join(map(str, value)) if name == 'size' else value}"
        for name in OPTIONS
        if (given := getattr(options, name)) is not None
        for value in (given if name == "op" else [given])
    ]
    if options.shapes:
        if set(options.stages) - {"kernels"}:
            parser.error(f"{options.shapes[0]} is only for the stage kernels")
        options.stages = ["kernels"]
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"no stage is called {unknown[0]!r}. Choose from: {', '.join(STAGES)}")
    return options


def run_stage(stage, options, store, scratch, deadline):
    """Returns the ids of its rows."""
    started = monotonic()
    reason = reason_to_skip(stage, store.run["gpu"], bool(options.stages), options.k)
    if reason or started > deadline:
        store.begin(stage.name)
        store.put(stage.name, stage.name, SKIPPED if reason else NOT_REACHED, reason=reason)
        return [stage.name]
    print(f"{stage.name}:", flush=True)
    row_ids = StageRun(stage, store, scratch, ["-k", options.k, *options.shapes]).run(deadline)
    store.run["seconds"][stage.name] = round(monotonic() - started)
    store.save()
    return row_ids


def summary(name, rows, seconds):
    counts = Counter(row["outcome"] for row in rows.values())
    tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    yield f"{name}, {seconds} s: {tally or 'no row matches'}"
    skips = dict.fromkeys(row["reason"] for row in rows.values() if row["outcome"] == SKIPPED)
    yield from (f"  skipped: {reason}" for reason in skips)
    unfinished = [row_id for row_id, x in rows.items() if x["outcome"] not in (PASSED, SKIPPED)]
    unfinished.sort(key=lambda row_id: rows[row_id]["outcome"] == NOT_REACHED)
    yield from (f"  {rows[x]['outcome']}: {x}" for x in unfinished[:_MOST_NAMED])
    if len(unfinished) > _MOST_NAMED:
        yield f"  and {len(unfinished) - _MOST_NAMED} more, which results.json names"


def main(words=None):
    """The status is 0 if some row passed, and every other one passed or was skipped."""
    options = parse_arguments(words)
    deadline = monotonic() + 60 * options.minutes
    run = describe_run(options.commit) | {"k": options.k, "seconds": {}}
    print(f"GPU: {run['gpu'] or 'none'}. CPU: {run['cpu']}, {run['threads']} threads", flush=True)
    store, lines, outcomes = Store(options.out, run), [], set()
    with tempfile.TemporaryDirectory(prefix="fastdet-bench-") as scratch:
        for name in options.stages or STAGES:
            row_ids = run_stage(STAGES[name], options, store, scratch, deadline)
            rows = {row_id: store.rows[row_id] for row_id in row_ids}
            lines += summary(name, rows, run["seconds"].get(name, 0))
            outcomes |= {row["outcome"] for row in rows.values()}
    print("", *lines, f"Saved {store.path}. `python -m bench.report` makes its tables.", sep="\n")
    return 0 if outcomes - {SKIPPED} == {PASSED} else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers end too.
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from here.")
