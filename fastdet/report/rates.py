"""Videos that state no frame rate, such as MJPEG captures. Their saved times are a guess."""

from dataclasses import replace
from itertools import chain, islice

from fastdet.store.records import Record
from fastdet.store.saved_results import SavedResults, SavedSource
from fastdet_kernels.errors import FastdetError

ASK_FOR_RATE = (
    "it states no frame rate, so its times assume 25 a second. Give the true one with --rate"
)
_ASSUMED_RATE = 25
_BARE_SUFFIXES = ".mjpg", ".mjpeg", ".h264", ".264", ".h265", ".265", ".hevc", ".obu"


def checking_rate(
    results: SavedResults, source: SavedSource, rate: float | None, opens_any: bool
) -> tuple[SavedSource, bool]:
    """`source`, with the times of `rate` if it states none, and whether its times stay a guess.

    Args:
        opens_any: Look into any file, not only those that are named as bare streams.
    """
    is_named_bare = source.name.suffix.lower() in _BARE_SUFFIXES
    if not source.is_video or not (is_named_bare or opens_any or rate):
        return source, False
    first = list(islice(source.records, 2))
    source = replace(source, records=chain(first, source.records))
    if any(abs((x["time"] or 0) - x["frame"] / _ASSUMED_RATE) > 1e-4 for x in first):
        return source, False
    try:
        lacks_rate = not _states_rate(results, source)
    except FastdetError:  # With the file gone, only its name or the user can tell.
        lacks_rate = is_named_bare or (source.is_feed and rate is not None)
    if not lacks_rate or rate is None:
        return source, lacks_rate

    def retimed(record: Record) -> Record:
        return record | {"time": round(record["frame"] / rate, 6)}

    return replace(source, records=map(retimed, source.records), given_rate=rate), False


def _states_rate(results: SavedResults, source: SavedSource) -> bool:
    path = results.locate(source)
    from av.format import Flags

    from fastdet.media.video.container import open_video

    with open_video(path, results.choice.track) as video:
        has_no_times = Flags.no_timestamps in Flags(video.container.format.flags)
        is_bare = has_no_times or video.is_a("jpeg_pipe")
        return not is_bare or bool(video.stream.codec_context.framerate)
