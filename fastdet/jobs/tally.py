"""What a job has done, and a guess at what is left. The tallies of several workers add up."""

from dataclasses import astuple, dataclass, field
from operator import add
from typing import NamedTuple

from fastdet.inference.predictor import Predictor
from fastdet.store.records import Record
from fastdet.streams.pipeline import Times

# A model that waits for more of its time than this is not what holds the job back.
_NOTABLE_WAIT = 0.2
# The queues hold about this many batches, so that over fewer a slow stage need not show as a wait.
_FEWEST_BATCHES = 6


class RecordCounts(NamedTuple):
    """The facts of one record that a job's summary adds up."""

    objects: int
    size: tuple[int, int]
    is_frame: bool
    is_still: bool

    @staticmethod
    def of(record: Record) -> "RecordCounts":
        size, is_frame = (record["height"], record["width"]), record["time"] is not None
        return RecordCounts(len(record["detections"]), size, is_frame, "still" in record)


@dataclass
class Tally:
    images: int = 0
    further_pages: int = 0
    """The pages of images after each one's first."""
    videos: int = 0
    frames: int = 0
    """The frames of videos."""
    still_frames: int = 0
    """The frames that `--skip-still` kept from the network."""
    dropped: int = 0
    """Frames of cameras that a newer one replaced before the model was free."""
    shrunk: int = 0
    """Pictures that the network saw too small to find their small objects."""
    objects: int = 0
    files_met: int = 0
    """Files that were done, were skipped or failed."""
    skipped: int = 0
    """Files that an earlier run had done."""
    images_met: int = 0
    """Images that were done, were skipped or failed."""
    video_bytes_met: int = 0
    """The size of the videos that have been opened."""
    frames_pending: int = 0
    """Frames still to come from the videos that are open, going by their declared lengths."""
    measured_bytes: int = 0
    """The size of the opened videos that declare a length. They hold `measured_frames`."""
    measured_frames: int = 0
    times: Times = field(default_factory=Times)

    def __add__(self, other: "Tally") -> "Tally":
        counts = map(add, astuple(self)[:-1], astuple(other)[:-1])
        return Tally(*counts, times=Times(*map(add, astuple(self.times), astuple(other.times))))  # type: ignore[misc]

    def count(self, counts: RecordCounts, predictor: Predictor, repeats: int = 1) -> None:
        """Count a record, or take some back with negative `repeats`. The caller counts images."""
        self.objects += repeats * counts.objects
        self.shrunk += repeats * predictor.shrinks_notably(counts.size)
        self.frames += repeats * counts.is_frame
        self.still_frames += repeats * counts.is_still

    @property
    def done(self) -> int:
        return self.images + self.further_pages + self.frames

    def total(self, images: int, video_bytes: int) -> int | None:
        """Images and frames in all. Unopened videos are taken to be like those opened so far."""
        unopened = max(0, video_bytes - self.video_bytes_met)
        if unopened and not self.measured_bytes:
            return None
        guessed = unopened * self.measured_frames // max(1, self.measured_bytes)
        return self.done + max(0, images - self.images_met) + self.frames_pending + guessed

    @property
    def limit(self) -> str | None:
        """The stage that held the job back, once there is enough to tell by."""
        decoding, model, writing, batches = astuple(self.times)
        if batches < _FEWEST_BATCHES:
            return None
        if max(decoding, writing) < _NOTABLE_WAIT * (decoding + model + writing):
            return "the model"
        return "decoding" if decoding > writing else "writing"
