"""`fastdet detect` as a process: its start-up and its peak memory."""

import os
import subprocess
import sys
from functools import partial

import pytest

from bench.inputs import STREET, TRAINED, photos

# A child's peak starts from its parent's size, so a small process stands between.
_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=-3); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
CASES = "--help", "1 photo", "80 photos", "1 photo, compiling the kernels", "1,189 frames"
ROWS = [*((case, "fastdet") for case in CASES), ("1 photo", "import torch")]


def race_process(race, note, table, case, contender, words, rounds=1, environment=None):
    """Time Python with these arguments. One more run first warms it up, and shows its memory."""
    command = [sys.executable, *words]
    kibibytes = subprocess.check_output([sys.executable, "-c", _PEAK, *command])
    if sys.platform == "linux" and not environment:  # Other systems count in other units.
        note(f"{table}, peak memory in MiB", case, contender, int(kibibytes) / 1024)
    call = partial(subprocess.run, command, env=environment, check=True, capture_output=True)
    race(table, case, contender, call, rounds=rounds, warm=True)


@pytest.mark.parametrize(("case", "contender"), ROWS)
def test_start_up(race, note, tmp_path, case, contender):
    words, environment = ["-m", "fastdet", "--help"], None
    if contender != "fastdet":
        words = ["-c", contender]
    elif case != "--help":
        sources = photos(80 if case == "80 photos" else 1)
        sources = [STREET.with_name("bottle-detection.mp4")] if "frames" in case else sources
        words = ["-m", "fastdet", "detect", *sources, "--model", TRAINED]
    if "compiling" in case:
        caches = dict.fromkeys(("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"), str(tmp_path))
        environment = os.environ | caches
    rounds = 1 if "," in case else 3
    race_process(race, note, "fastdet detect", case, contender, words, rounds, environment)
