from pathlib import Path
from unittest import mock

import av
import pytest

from fastdet.jobs import decoding
from fastdet.store import drawings
from tests.cli.commands import counting_frames, interrupted_at, run, save, save_clip, shown
from tests.media.clips import box_of, cut, played, texture, write_clip


@pytest.fixture(autouse=True)
def sources(workplace):
    save("in/a.png", red=[(0, 0)])
    save_clip("in/clip.mp4", 120)


def test_a_drawn_video_plays_in_a_browser_and_keeps_the_timing():
    times = [0, 0.04, 0.05, 1.5, 1.533, 1.7]
    frames = (x[:, :, ::-1].repeat(3, 0).repeat(3, 1)[:241, :321] for x in texture(6))
    write_clip("odd.mkv", frames, times=times, layout="yuv444p")
    run("odd.mkv --draw")
    content = Path("fastdet-out/odd.mkv.drawn.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    with av.open("fastdet-out/odd.mkv.drawn.mp4") as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == (
            "h264",
            "yuv420p",
            322,
            242,
        )
    assert [time for time, _ in played("fastdet-out/odd.mkv.drawn.mp4")] == pytest.approx(times)


def test_a_drawn_phone_video_is_not_turned_twice():
    write_clip("phone.mov", 3, prepare=lambda stream: stream.set_display_rotation(90))
    run("phone.mov --out out --draw")
    with av.open("out/phone.mov.drawn.mp4") as container:
        frame = next(container.decode())
    assert (frame.width, frame.height, frame.rotation) == (64, 96, 0)


def test_a_stopped_drawing_plays_and_is_continued(monkeypatch):
    monkeypatch.setattr(drawings, "_PIECE_FRAMES", 25)
    run("in --out whole --draw --start 1")
    for frame, start in (40, 25), (95, 75):
        with interrupted_at(frame):
            run("in --out in --draw --start 1", status=130)
        assert len(played(f"in/clip.mp4.drawn.{start}.partial.mp4")) == frame - 10 - start
    cut(Path("in/clip.mp4.drawn.25.partial.mp4"), 0.7)
    run("in --out in --draw --start 1")
    assert shown("in") == shown("whole") | {"a.png": mock.ANY, "clip.mp4": mock.ANY}
    joined = played("in/clip.mp4.drawn.mp4")
    assert [time for time, _ in joined] == pytest.approx([index / 10 for index in range(110)])
    for index, (_, plain) in list(enumerate(played("in/clip.mp4")))[10:]:
        change = abs(joined[index - 10][1].astype(int) - plain).max(2)
        x1, y1, x2, y2 = (2 * x for x in box_of(index))
        outline = change[y1:y2, x1], change[y1:y2, x2 - 1], change[y1, x1:x2], change[y2 - 1, x1:x2]
        assert min(side.mean() for side in outline) > 20


def test_drawing_can_be_added_to_finished_results_without_detection():
    run("in --out out")
    with counting_frames() as frames:
        run("in --out out --draw")
    assert not frames
    run("in --out whole --draw")
    assert shown("out") == shown("whole")
    assert len(played("out/clip.mp4.drawn.mp4")) == 120


def test_large_videos_take_turns_at_the_encoder(monkeypatch):
    monkeypatch.setattr(decoding, "_MOST_DRAWN_PIXELS", 2 * 192 * 128)
    for name in "bcde":
        save_clip(f"in/{name}.mp4", 60)
    unfinished, write = [], drawings.DrawnVideo.write

    def counting(*arguments):
        write(*arguments)
        unfinished.append(len(list(Path("out").glob("*.jsonl.partial"))))

    monkeypatch.setattr(drawings.DrawnVideo, "write", counting)
    run("in --out out --draw --workers 6 --batch-size 2")
    assert len(unfinished) == 360
    assert max(unfinished) <= 2
