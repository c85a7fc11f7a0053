"""Encoding a piece of video."""

from contextlib import closing
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from fastdet import FastdetError
from fastdet.files import is_disk_full
from fastdet.media.video.writer import Piece


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("live", [False, True])
def test_a_piece_can_be_closed_after_the_disk_has_filled(live):
    def write_all():
        with closing(Piece(Path("/dev/full"), (64, 96), Fraction(25), Fraction(1), live)) as piece:
            for number in range(200):
                piece.write(np.full((64, 96, 3), number, np.uint8), number / 25)

    with pytest.raises(FastdetError) as failure:
        write_all()
    assert is_disk_full(failure.value)
