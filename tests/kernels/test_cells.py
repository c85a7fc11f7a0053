import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from fastdet_kernels.cpu.cells import PATCH, cell_means, compare_cells


@pytest.mark.parametrize("side", [2, 4, 8])
@pytest.mark.parametrize("seed", range(10))
def test_cells_are_rounded_means_and_the_last_ones_end_at_the_edges(side, seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(side, [40, 300]).tolist()
    plane = rng.integers(255 * (seed == 0), 256, (height, width + seed), np.uint8)
    tops, lefts = (np.minimum(np.arange(0, x, side), x - side) for x in (height, width))
    squares = sliding_window_view(plane, (side, side))[tops][:, lefts]
    expected = np.floor(squares.mean((2, 3)) + 0.5)
    np.testing.assert_array_equal(cell_means(plane, height, width, side), expected)


@pytest.mark.parametrize("seed", range(20))
def test_a_change_equals_its_plain_description(seed):
    rng = np.random.default_rng(seed)
    old, new = rng.integers(0, 256, (2, *rng.integers(1, [9, 100])), np.uint8)
    difference = new.astype(int) - old
    padded = np.pad(difference, [(PATCH - 1, 0), (0, max(0, PATCH - old.shape[1]))])
    patches = sliding_window_view(padded, (PATCH, PATCH)).mean((2, 3))
    largest = abs(difference).max(1)
    expected = difference.std(), largest.max(), largest.argmax(), abs(patches).max()
    assert compare_cells(old, new) == pytest.approx(expected)
