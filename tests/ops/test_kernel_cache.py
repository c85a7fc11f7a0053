"""Compiled code that a power cut has damaged on disk."""

import numba
import pytest

from fastdet_kernels.cpu.codegen.jit import compiled

HARMS = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeros": lambda data: bytes(len(data)),
    "hole": lambda data: data[:100] + bytes(len(data) // 2) + data[100 + len(data) // 2 :],
}


def doubled(x):
    return 2 * x


def result_and_hits(x):
    """The result of a new process's first call, and whether its code came from the cache."""
    function = compiled(doubled)
    return function(x), sum(function.stats.cache_hits.values())


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_file_is_compiled_again_and_replaced(tmp_path, suffix, harm):
    assert result_and_hits(4) == (8, 0)
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(HARMS[harm](path.read_bytes()))
    assert [result_and_hits(4), result_and_hits(4)] == [(8, 0), (8, 1)]


def test_an_index_that_points_to_other_code_is_not_believed(tmp_path):
    assert [result_and_hits(4), result_and_hits(0.25)] == [(8, 0), (0.5, 0)]
    for_integers, for_floats = sorted(tmp_path.rglob("*.nbc"))
    for_floats.write_bytes(for_integers.read_bytes())
    assert [result_and_hits(0.25), result_and_hits(0.25)] == [(0.5, 0), (0.5, 1)]
