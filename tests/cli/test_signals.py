"""Ctrl-C and SIGTERM at seeded moments: at the Nth call or return in the thread that writes."""

import random
import shutil
import signal
import sys
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from unittest import mock

import pytest

from fastdet import interrupts
from fastdet.cli import run as command
from fastdet.store import drawings
from tests.cli.commands import run, save, save_clip, save_pages, saved, shown
from tests.media.clips import played


@pytest.fixture(autouse=True)
def hearing_ctrl_c():
    """A shell's background job ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@contextmanager
def signalled(number=None, moment=None):
    """Counts the moments from when a job has its sources. If it ends sooner, so does the wait."""
    moments, deferred = count(), command.deferred_signals

    def profile(*_):
        if next(moments) == moment:
            sys.setprofile(None)
            signal.raise_signal(number)

    @contextmanager
    def watched(**arguments):
        with deferred(**arguments):
            sys.setprofile(profile)
            yield
            if sys.getprofile() and number:
                signal.raise_signal(number)
            sys.setprofile(None)

    with mock.patch.object(command, "deferred_signals", watched):
        yield moments


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "coco", "darknet", "yolo"])
def test_wherever_signals_land_the_outputs_are_those_of_one_run(workplace, monkeypatch, kind):
    monkeypatch.setattr(drawings, "_PIECE_FRAMES", 16)
    save("in/a.png", red=[(0, 0)])
    save_pages("in/pages.tif", 3)
    save_clip("in/clip.mp4", 40)
    job, rng = f"in --draw --format {kind} --batch-size 4 --out", random.Random(kind)
    run(f"{job} whole")
    whole = shown("whole")
    with signalled() as moments:
        run(f"{job} counted")
    length = next(moments)
    for third in range(3):
        first = rng.randrange(length // 3) + third * length // 3
        for moment in first, rng.randrange(length // 2):
            number = rng.choice([signal.SIGINT, signal.SIGTERM])
            with signalled(number, moment):
                assert run(f"{job} out", status=128 + number).stderr.endswith("Stopped\n")
            pieces = [played(path) for path in Path("out").glob("*.partial.mp4")]
            for journal in Path("out").glob("*.jsonl.partial") if moment == first else ():
                assert sum(map(len, pieces)) == len(saved(journal))  # No frame was half written.
            assert all(whole[name] == x for name, x in shown("out").items() if name in whole)
        run(f"{job} out")
        assert shown("out") == whole
        shutil.rmtree("out")


def test_only_a_signal_that_comes_well_after_the_first_kills(monkeypatch):
    actions = []
    with suppress(interrupts.Interrupted), interrupts.deferred_signals(may_insist=True):
        receive = signal.getsignal(signal.SIGTERM)
        with mock.patch("signal.raise_signal", lambda x: actions.append(signal.getsignal(x))):
            for seconds in 0, 60, -1:
                monkeypatch.setattr(interrupts, "_SECONDS_BEFORE_INSISTING", seconds)
                assert not actions
                receive(signal.SIGTERM, None)
    assert actions == [signal.SIG_DFL]
    interrupts.stop_if_interrupted()
