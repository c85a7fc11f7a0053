"""The counts that `fastdet detect` shows while it works, and the line that ends it."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fastdet.inference.tiles import shrinking_hint
from fastdet.jobs.claims import Leftovers
from fastdet.jobs.tally import Tally
from fastdet.wording import counted

_MOST_NAMED = 20


def so_far(tally: Tally, files: int) -> str:
    done = f"{tally.files_met:,}/{counted(files, 'file')}, " if files else ""
    return done + counted(tally.objects, "object")


def summary(
    tally: Tally,
    seconds: float,
    saved_in: Path | None,
    failed: list[str],
    left_out: Counter[str] | None = None,
    leftovers: Leftovers | None = None,
    runs_in: str | None = None,
    hints: Sequence[str | None] = (),
) -> str:
    places = [counted(tally.images, "image")] if tally.images else []
    if tally.further_pages:
        places[0] += f" ({tally.images + tally.further_pages:,} pages)"
    if tally.frames:
        places.append(f"{counted(tally.frames, 'frame')} of {counted(tally.videos, 'video')}")
    found = f"{counted(tally.objects, 'object')} in {' and '.join(places)}, {seconds:.1f} s"
    parts = [found if places else "No new results"]
    if tally.times.batches:
        limit = f", limited by {tally.limit}" if tally.limit else ""
        parts.append(f"{tally.done / seconds:,.1f} frames/s{limit}")
    if runs_in and places:
        parts.append(f"the model ran in {runs_in}")
    if tally.still_frames:
        parts.append(counted(tally.still_frames, "still frame"))
    if tally.dropped:
        parts.append(f"{counted(tally.dropped, 'frame')} dropped")
    if tally.skipped:
        parts.append(f"{counted(tally.skipped, 'file')} already done")
    if saved_in and tally.done + tally.skipped:
        parts.append(f"saved in {saved_in}")
    if left_out:
        parts.append(f"left out {_by_extension(left_out)}")
    if leftovers and (count := leftovers.without_source):
        renamed = f" ({leftovers.renamed:,} renamed)" if leftovers.renamed else ""
        have = "has" if count == 1 else "have"
        parts.append(f"{counted(count, 'stored result')} {have} no source{renamed}")
    if tally.shrunk:
        parts.append(shrinking_hint(tally.shrunk))
    parts += filter(None, hints)
    if failed:
        named = ", ".join(failed[:_MOST_NAMED]) + ", and those above" * (len(failed) > _MOST_NAMED)
        parts.append(f"{len(failed):,} failed: {named}")
    return "; ".join(parts)


def _by_extension(counts: Counter[str]) -> str:
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    parts = [f"{count:,} {suffix or 'with no extension'}" for suffix, count in ranked[:_MOST_NAMED]]
    if rest := sum(count for _, count in ranked[_MOST_NAMED:]):
        parts.append(f"{rest:,} more")
    return ", ".join(parts)
