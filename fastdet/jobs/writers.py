"""Writers, which take the records and drawings of one source. A decoding thread opens each."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fastdet.jobs.sources import JobSource, check_not_input
from fastdet.jobs.tally import RecordCounts
from fastdet.media.choice import FrameChoice, Position
from fastdet.store import paths
from fastdet.store.drawings import DrawnVideo, pieces_of, save_drawn_image
from fastdet.store.journal import Journal
from fastdet.store.records import Record

if TYPE_CHECKING:
    from fastdet.media.video.reader import VideoInfo


class Writer:
    """Takes one source's results. This base class saves nothing, for a job that only prints.

    Attributes:
        label: The source's name in its records.
        needs_frames: False if there is no need to decode the source, since its records exist.
        after: The frame to go on after. A camera's next frame gets the number that follows it.
        until: Reading ends with the first frame whose number is above this.
        counted_until: The last frame that the video's parts recorded and counted, or -1.
        discarded: The records that the video's parts counted, but that have to be made again.
        stored: An earlier run's records of the first frames to come, which need no detection.
        draws: `write` wants the annotated picture.
        keeps_pictures: `offer_picture` wants each frame, before `write` gets its record.
    """

    info: "VideoInfo"
    keeps_pictures = False

    def __init__(self, source: JobSource) -> None:
        self.source, self.label = source, source.label
        self.needs_frames, self.draws = True, False
        self.after: Position | None = None
        self.until, self.counted_until, self.discarded = math.inf, -1, Counter[RecordCounts]()
        self.stored: Iterator[Record] = iter(())
        self.damage: str | None = None
        self._journal: Journal | None = None
        self._held = ExitStack()

    def open(self) -> None: ...

    def draws_page(self, page: int) -> bool:
        return self.draws

    def note_damage(self, problem: str) -> None:
        self.damage = self.damage or problem

    def offer_picture(self, record: Record, bgr: Callable[[], np.ndarray]) -> None: ...

    def write(self, record: Record, drawn: np.ndarray | None) -> None: ...

    def flush(self) -> None:
        """Hand what has been written to the system, which keeps it if this process is killed."""
        if self._journal:
            self._journal.flush()

    def finish(self) -> None: ...

    def close(self) -> None:
        """Release files and locks. This is called whether or not `finish` was."""
        self._held.close()


MakeWriter = Callable[[JobSource], Writer]


class DrawingWriter(Writer):
    """Saves the drawings of a job that prints its records. Each run makes them anew."""

    def __init__(
        self, folder: Path, inputs: frozenset[Path], choice: FrameChoice, source: JobSource
    ) -> None:
        super().__init__(source)
        self.draws, self._base, self._inputs = True, folder / source.name, inputs
        self._choice = choice
        self._video: DrawnVideo | None = None

    def open(self) -> None:
        if self.source.is_video:
            for path in paths.output_path(self._base, "drawn", True), *pieces_of(self._base):
                check_not_input(path, self._inputs)
            self._video = self._held.enter_context(closing(DrawnVideo(self._base, 0, self._choice)))

    def write(self, record: Record, drawn: np.ndarray | None) -> None:
        assert drawn is not None
        if self._video:
            self._video.write(drawn, record["time"] or 0, self.info)
        else:
            path = paths.page_drawing(self._base, record["frame"])
            check_not_input(path, self._inputs)
            save_drawn_image(drawn, path)

    def finish(self) -> None:
        if self._video:
            self._video.finish(self.info)
