"""Encoding a piece of video."""

from contextlib import closing
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from fastdet import FastdetError
from fastdet.files import is_disk_full
from fastdet.media.video import writer
from fastdet.media.video.writer import Piece, measure_piece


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


def test_a_live_piece_holds_under_a_second_back_however_many_cores_there_are(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "usable_cores", lambda: 32)
    path = tmp_path / "a.mp4"
    with closing(Piece(path, (1080, 64), Fraction(25), Fraction(1), live=True)) as piece:
        for number in range(50):
            piece.write(np.full((1080, 64, 3), number, np.uint8), number / 25)
        assert measure_piece(path)[0] > 25
