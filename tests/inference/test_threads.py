"""The pool of threads, and networks whose helpers are late or interrupted."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastdet.backends.cpu import program as cpu
from fastdet.graph.program import IMAGE
from fastdet.threads import lanes, openmp
from fastdet_kernels.cpu import threads
from tests.graph.builders import conv, graph_of, noise

GRAPH = graph_of(16, (conv(16, 96, size=3), (IMAGE,)), (conv(96, 160, 3, activation="mish"), (0,)))


@pytest.fixture
def twelve_threads(use_threads):
    use_threads(12)


def test_parts_keep_their_order_and_may_be_nested():
    def squares(count):
        return threads.in_parallel(lambda n: n * n, range(count), 3)

    assert threads.in_parallel(squares, range(9), 4) == [
        [n * n for n in range(x)] for x in range(9)
    ]


def test_the_first_error_is_raised():
    with pytest.raises(IndexError):
        threads.in_parallel([1, 2, 3].__getitem__, range(99), 4)


@pytest.mark.skipif(not openmp.libraries(), reason="needs OpenMP")
def test_lanes_use_every_thread(twelve_threads):
    together = threading.Barrier(12, timeout=60)
    assert sorted(lanes.in_lanes(lambda _: [together.wait()], range(12))) == [*range(12)]
    shares = lanes.in_lanes(lambda _: [torch.get_num_threads()], range(7), 5, widen_last=True)
    assert (sum(shares[:5]), shares[5:]) == (12, [6, 6])


def test_a_network_does_not_wait_for_helpers_and_late_ones_do_no_harm(twelve_threads, monkeypatch):
    late, x, program = [], noise(1, 16, 40, 40), cpu.CpuProgram(GRAPH)
    expected = program(x)

    def without_helpers(work, count):
        late.extend((work, number) for number in range(1, count))
        work(0)

    monkeypatch.setattr(threads, "with_helpers", without_helpers)
    found, other = program(x), program(-x)
    assert len(late) == 22
    for work, number in late:
        work(number)
    assert torch.equal(found[0], expected[0])
    assert not torch.equal(other[0], expected[0])


def test_calls_at_once_keep_their_own_memory(twelve_threads):
    program, batches = cpu.CpuProgram(GRAPH), [noise(1 + n % 2, 16, 20 + n, 30) for n in range(8)]

    def run(index):
        with openmp.sharing_threads(index % 3 == 0):
            return program(batches[index % 8])[0]

    expected = [program(x)[0] for x in batches]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(run, range(24)), expected * 3))


def test_an_interrupt_passes_through_openmp(twelve_threads):
    def work(_):
        raise KeyboardInterrupt

    with openmp.sharing_threads(), pytest.raises(KeyboardInterrupt):
        openmp.with_helpers(work, 2)


def test_a_lack_of_memory_is_one_that_the_engine_knows(monkeypatch):
    def no_memory(*_):
        raise MemoryError

    monkeypatch.setattr(cpu, "aligned_bytes", no_memory)
    with pytest.raises(torch.OutOfMemoryError):
        cpu.CpuProgram(GRAPH)(noise(1, 16, 8, 8))


@given(st.integers(0, 200), st.integers(1, 9), st.integers(1, 17))
def test_parts_hold_each_item_once_and_no_lane_gets_more_than_its_share(count, size, lane_count):
    parts = [range(count)[x] for x in lanes.even_parts(count, size, lane_count)]
    assert [item for part in parts for item in part] == list(range(count))
    assert all(1 <= len(part) <= size for part in parts)
    loads = [sum(map(len, parts[lane::lane_count])) for lane in range(lane_count)]
    assert max(loads) <= max(size, -(-count // lane_count))
