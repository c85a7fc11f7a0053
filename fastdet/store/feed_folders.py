"""The folder of a camera or a pipe, whose records are in files named by when they began."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fastdet.addresses import TAG, parse_address
from fastdet.files import naming, write_whole
from fastdet.store import paths
from fastdet.store.journal import Journal
from fastdet.store.ledger import digest_of
from fastdet.store.records import read_records
from fastdet_kernels.errors import FastdetError

_LONGEST_NAME = 80


def folder_names(labels: Sequence[str], out: Path | None) -> Iterator[str]:
    """The name of each feed's folder. A camera that has a folder in `out` keeps it."""
    earlier = _camera_folders(out) if out else {}
    for label in labels:
        name = _folder_name(label)
        yield name if out and os.path.exists(out / name) else earlier.get(label, name)  # noqa: PTH110


def _folder_name(label: str) -> str:
    """The readable words of a feed's label, and a digest that keeps alike labels apart."""
    words = re.sub(r"[^A-Za-z0-9.]+", "-", label.partition("://")[2] or label).strip("-.")
    return f"{words[:_LONGEST_NAME] or 'stdin'}-{digest_of(label)[:6]}{paths.FEED_FOLDER}"


def _camera_folders(out: Path) -> dict[str, str]:
    """The folders whose records hold a camera's whole address, by that camera's safe label."""
    folders = {}
    for folder in sorted(out.glob(f"*{paths.FEED_FOLDER}")):
        with suppress(FastdetError, StopIteration, ValueError):
            stored = next(read_records(min(folder.glob("*.jsonl*"))))["source"]
            label = parse_address(stored).label
            may_show_a_secret = TAG in label and "=" in stored
            if "://" in stored and TAG not in stored and not may_show_a_secret:
                folders[label] = folder.name
    return folders


def finish_files(base: Path, journal: Journal) -> None:
    """Give a journal, and the drawn video beside it, their final names."""
    # The records are renamed last, since they tell a later job what is unfinished.
    if os.path.lexists(drawn := paths.piece_path(base, 0)):
        with naming(drawn):
            drawn.replace(paths.output_path(base, "drawn", is_video=True))
    journal.finish()


def finish_leftovers(folder: Path) -> None:
    """Finish the files that a stopped job left, without the torn line of a kill or a full disk."""
    from fastdet.media.video.writer import measure_piece

    for left in sorted(folder.glob("*.jsonl.partial")):
        journal, base = Journal(left.with_suffix("")), left.with_suffix("").with_suffix("")
        with naming(left):
            if not measure_piece(piece := paths.piece_path(base, 0))[0]:
                piece.unlink(missing_ok=True)
            if journal.count:
                finish_files(base, journal)
            else:
                left.unlink()


def mark(folder: Path, names: Sequence[str], has_records: bool) -> None:
    """Write the folder's `FEED_MARK`, before a job adds records that use these class names."""
    if not has_only_names(folder, names):
        write_whole(folder / paths.FEED_MARK, b"" if has_records else digest_of(names).encode())


def has_only_names(folder: Path, names: Sequence[str]) -> bool:
    """Whether all of the folder's records come from models with these class names."""
    with naming(path := folder / paths.FEED_MARK):
        return path.exists() and path.read_bytes() == digest_of(names).encode()
