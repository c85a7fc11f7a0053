"""`fastdet report` as a process on a million records, and its page in a browser."""

import random
import subprocess
import sys
from itertools import compress

import pytest

from bench.bench_command import race_process
from tests.report.browser import in_page, needs_chromium
from tests.report.results import box, write_records

# By case: videos, frames a second, and the chance that an object comes or goes in a frame.
ARCHIVES = {"100 videos": (100, 10, 0.002), "1 video, flickering": (1, 0.5, 0.25)}
NAMES = "person", "car", "car", "dog"


def write_archive(records, videos, rate, chance, folder):
    """Each of four objects is there half of the time."""
    rng = random.Random(0)

    def frames():
        present = [rng.random() < 0.5 for _ in NAMES]
        for _ in range(records // videos):
            present = [x != (rng.random() < chance) for x in present]
            yield [
                box(*(rng.randrange(40000) / 100 for _ in "xy"), name, round(rng.random(), 6))
                for name in compress(NAMES, present)
            ]

    for number in range(videos):
        write_records(folder / f"camera-{number}.mp4.jsonl", frames(), rate)


@pytest.mark.parametrize("case", ARCHIVES)
def test_a_million_records(race, note, tmp_path, case):
    write_archive(10**6, *ARCHIVES[case], tmp_path)
    words = ["-m", "fastdet", "report", tmp_path, "--no-thumbnails"]
    race_process(race, note, "fastdet report, a million records", case, "fastdet", words)


@needs_chromium
def test_the_page(note, tmp_path):
    write_archive(28_500, 10, 0.5, 0.25, tmp_path)
    words = [sys.executable, "-m", "fastdet", "report", tmp_path]
    page = subprocess.check_output(words, text=True, stderr=subprocess.DEVNULL).strip()
    script = """
        const laidOut = () => document.body.offsetHeight && performance.now(), loaded = laidOut();
        enter("score", "0.5");
        return [events.length, loaded, laidOut() - loaded];
    """
    count, *milliseconds = in_page(page, script)
    assert count >= 10_000
    for case, value in zip(("opening", "a filter"), milliseconds, strict=True):
        note("The report's page, 10,000 events, in ms", case, "fastdet", value)
