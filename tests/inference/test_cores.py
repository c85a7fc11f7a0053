"""The default number of threads, in containers that the tests lay out as files."""

import os

import pytest
import torch

from fastdet.threads import cores

V1 = "37 36 0:33 {} /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
V2 = "46 36 0:42 / /sys/fs/cgroup rw,relatime - cgroup2 cgroup2 rw\n"


def v1_quota(microseconds, group=""):
    folder = f"cpu,cpuacct/{group}"
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.fixture
def contain(tmp_path, monkeypatch):
    """Puts the process into control groups, on a host of 16 cores with two threads each."""

    def lay_out(groups, mounts, limits):
        files = {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}
        files |= {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
        for cpu in range(32):
            files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = cpu // 2
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cores, "_ROOT", tmp_path)
    monkeypatch.setattr(cores, "_quota", cores._quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)), raising=False)
    monkeypatch.setattr(torch, "get_num_interop_threads", lambda: 64)
    for name in "OMP_NUM_THREADS", "MKL_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    return lay_out


@pytest.mark.parametrize(
    ("groups", "mounts", "limits", "expected"),
    [
        ("0::/", V2, {"cpu.max": "200000 100000"}, 2),
        ("0::/", V2, {"cpu.max": "250000 100000"}, 3),
        ("0::/", V2, {"cpu.max": "10000 100000"}, 1),
        ("0::/", V2, {"cpu.max": "max 100000"}, 32),
        ("0::/", V2, {"cpu.max": "6400000 100000"}, 32),
        ("0::/a/b", V2, {"a/cpu.max": "400 100", "a/b/cpu.max": "max 100", "c/cpu.max": "1 1"}, 4),
        ("2:cpu,cpuacct:/docker/a\n1:cpuset:/", V1.format("/docker/a"), v1_quota(200000), 2),
        ("2:cpu,cpuacct:/a\n0::/", V2 + V1.format("/"), v1_quota(-1) | v1_quota(300000, "a"), 3),
        ("2:cpu,cpuacct:/", V1.format("/docker/a"), v1_quota(200000), 2),
        ("2:cpu,cpuacct:/", V1.format("/"), v1_quota(-1), 32),
        ("0::/", V2, {"cpu.max": "1 0"}, 32),
        ("", "", {}, 32),
    ],
)
def test_usable_cores_follow_the_quota(contain, groups, mounts, limits, expected):
    contain(groups, mounts, limits)
    assert cores.usable_cores() == expected


@pytest.mark.parametrize(
    ("before", "variable", "after"),
    [
        (32, None, 2),
        (16, None, 2),
        (6, None, 6),
        (1, None, 1),
        (32, "OMP_NUM_THREADS", 32),
        (32, "MKL_NUM_THREADS", 32),
    ],
)
def test_only_a_default_is_lowered(contain, use_threads, monkeypatch, before, variable, after):
    contain("0::/", V2, {"cpu.max": "200000 100000"})
    use_threads(before)
    if variable:
        monkeypatch.setenv(variable, str(before))
    cores.fit_torch_to_quota.__wrapped__()
    assert torch.get_num_threads() == after
