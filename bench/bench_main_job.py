"""The first things to learn of a device: does doctor pass, and does a video job run as designed?"""

import json
import subprocess
import sys
from time import perf_counter

import pytest
import torch

import fastdet
from bench.checks import share_matched
from bench.inputs import DEVICE, STREET, TRAINED, need_reference_data
from fastdet.options import DEFAULT_CONF

ON_GPU = DEVICE.type == "cuda"
# The difference in score, the least IoU, and the least share of detections that are that close.
TOLERANCES = {"fp32": (0.001, 0.99, 0.999), "fp16": (0.03, 0.9, 0.99)}
TABLE = "the main job, in checks and counts"


def run_fastdet(*words):
    command = [sys.executable, "-m", "fastdet", *map(str, words)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def detect(out, *options):
    """The main job's records."""
    need_reference_data()
    run_fastdet("detect", STREET, "--model", TRAINED, "--out", out, *options)
    return list(map(json.loads, (out / f"{STREET.name}.jsonl").read_text().splitlines()))


@pytest.fixture(scope="module")
def cpu_records(tmp_path_factory):
    return detect(tmp_path_factory.mktemp("cpu"), "--device", "cpu")


def test_doctor(capsys):
    text = run_fastdet("doctor")
    with capsys.disabled():  # For log.txt.
        print(text)
    assert f"Kernels: {'Triton' if ON_GPU else 'Numba'}" in text


@pytest.mark.parametrize("precision", ["fp16", "fp32"] if ON_GPU else ["fp32"])
def test_the_detections_are_the_cpus(note, tmp_path, cpu_records, precision):
    is_default, started = precision == ("fp16" if ON_GPU else "fp32"), perf_counter()
    records = detect(tmp_path, *([] if is_default else ["--precision", precision]))
    note(TABLE, f"{precision}: seconds", "fastdet", perf_counter() - started)
    ours, expected = ([(x["frame"], x["time"]) for x in each] for each in (records, cpu_records))
    assert ours == expected
    *closeness, least_share = TOLERANCES[precision]
    share = share_matched(records, cpu_records, DEFAULT_CONF, *closeness)
    note(TABLE, f"{precision}: % of detections as on the CPU", "fastdet", 100 * share)
    assert share >= least_share


def test_a_gpu_uses_triton_and_replays_a_graph(note, tmp_path, monkeypatch):
    from bench.videos import command  # Importing these needs PyAV, which doctor's row does not.
    from fastdet.detector import Detector
    from fastdet.ops.backends import uses_triton
    from fastdet_kernels import cpu

    need_reference_data()
    detectors, initialise = [], Detector.__init__

    def noting(detector, *arguments, **options):
        initialise(detector, *arguments, **options)
        detectors.append(detector)

    monkeypatch.setattr(Detector, "__init__", noting)
    for name in cpu.__all__ if ON_GPU else ():  # Reaching a portable kernel now fails the job.
        monkeypatch.setattr(cpu, name, None)
    output = command([STREET], tmp_path)
    (detector,) = detectors
    frames = len((tmp_path / f"{STREET.name}.jsonl").read_text().splitlines())
    batches = -(-frames // detector.batch_size)
    assert uses_triton(detector.backend, detector.device) == ON_GPU, output
    note(TABLE, "batches", "fastdet", batches)
    note(TABLE, "batches replayed from a CUDA graph", "fastdet", detector.graph_replays)
    # The first batch records the graph.
    assert detector.graph_replays >= batches - 1 if ON_GPU else not detector.graph_replays, output


@pytest.mark.skipif(not ON_GPU, reason="cuDNN is tuned only on a GPU")
@pytest.mark.parametrize("tuned", [False, True])
def test_what_tuning_cudnn_costs_and_gains(note, tuned):
    need_reference_data()
    detector, contender = fastdet.load(TRAINED), "fastdet" if tuned else "fastdet, untuned"
    with torch.backends.cudnn.flags(enabled=True, deterministic=not tuned):
        for case in "seconds of a first job", "seconds of a second job":
            started = perf_counter()
            assert len(list(detector.video(STREET))) == 795
            note(TABLE, case, contender, perf_counter() - started)
