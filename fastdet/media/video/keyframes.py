"""Where a video's keyframes are, found from its packets without decoding them."""

from collections.abc import Iterator
from pathlib import Path

from fastdet.media.choice import Position
from fastdet.media.video.container import open_video
from fastdet.media.video.reader import placed_groups
from fastdet.media.video.skipping import LostCount, countable_start


def frame_positions(path: Path, track: int | None) -> Iterator[tuple[Position, bool]]:
    """The number and time that `read_video` gives each frame, and whether it is a keyframe.

    Raises `LostCount` for a file that is damaged, or whose packets do not tell its frames.
    """
    with open_video(path, track) as video:
        if (start := countable_start(video)) is None:
            raise LostCount
        for group, positions in placed_groups(video, start):
            yield from ((x, pts == group.packets[0].pts) for pts, x in positions.items())
