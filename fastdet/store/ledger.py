"""The ledger in an output folder's `.fastdet`: the job's settings, and each source's entry."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from fastdet.files import naming, write_whole
from fastdet.options import Format
from fastdet.store.fingerprint import Identity
from fastdet.store.paths import with_ending
from fastdet_kernels.errors import FastdetError

FORMAT_VERSION = 2
LEDGER = ".fastdet"


@dataclass
class FolderEntry:
    settings: dict[str, Any]
    tables: list[Format] = field(default_factory=list)
    """The formats of the folder's `images.*` files, which gather all of its images' records."""


@dataclass
class SourceEntry:
    """The ledger's entry for one source. A job fills in the fields that format version 1 lacks."""

    settings: str
    """A digest of the job's settings."""
    identity: Identity
    is_video: bool
    outputs: list[str] = field(default_factory=list)
    """The kinds of file that belong to the source, whether or not they are written yet."""
    damage: str | None = None
    content: str | None = None
    """A digest of the whole source."""
    name: str | None = None
    """What the names of the results start with, below the output folder."""
    path_below: str | None = None
    """The source's path below the folder or pattern that it was found in."""
    location: str | None = None
    """The source's path from the output folder, which holds when both are moved together."""
    job_started: int = 0
    """When the job that first met the source began, in nanoseconds."""
    pages: int = 1
    """How many of an image's pages have drawings and labels that belong to it."""
    may_lack_pages: bool = False
    """The image's records may end before its last page."""
    pieces: list[int] = field(default_factory=list)
    """The first frame of each piece of a drawn video. Only format version 1 stores these."""
    cuts: list[tuple[int, float]] = field(default_factory=list)
    """While a video is shared in parts: the number and time of the frame before each later part."""


_Entry = TypeVar("_Entry", FolderEntry, SourceEntry)


def read_entry(path: Path, kind: type[_Entry]) -> _Entry | None:
    with naming(path):
        content = path.read_bytes() if path.exists() else b""
    if not content:  # A power cut can leave a new file empty.
        return None
    try:
        fields = json.loads(content)
        version = fields.pop("format_version")
        if version > FORMAT_VERSION:
            raise FastdetError(
                f"{path}: a later fastdet wrote this. Upgrade, or use another folder"
            )
        if version == 1 and kind is SourceEntry and not fields["is_video"]:
            # It read first pages alone. JPEG files, which most archives hold, have no others.
            fields["may_lack_pages"] = not path.stem.lower().endswith((".jpg", ".jpeg"))
        return kind(**fields)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise FastdetError(
            f"{path}: this file is damaged. Delete it, and use --overwrite"
        ) from error


def write_entry(path: Path, entry: FolderEntry | SourceEntry) -> None:
    write_whole(path, json.dumps({"format_version": FORMAT_VERSION, **vars(entry)}).encode())


def folder_entry_path(folder: Path) -> Path:
    return folder / LEDGER / "folder.json"


def source_entry_path(folder: Path, name: Path) -> Path:
    return with_ending(folder / LEDGER / "sources" / name, ".json")


def source_entries(folder: Path) -> list[tuple[Path, Path]]:
    """The file of each source's entry, and the source's name as far as that file's name tells."""
    root = folder / LEDGER / "sources"
    files = sorted(x for x in root.rglob("*.json") if x.is_file())
    return [(file, file.relative_to(root).with_suffix("")) for file in files]


def parts_folder(folder: Path, name: Path) -> Path:
    """Where the parts of a video that was cut keep their records, until they are joined."""
    return source_entry_path(folder, name).with_suffix(".cuts")


def stored_settings(folder: Path) -> dict[str, Any] | None:
    """The settings of an output folder's job, or None. This takes no lock, and writes nothing."""
    entry = read_entry(folder_entry_path(folder), FolderEntry)
    return entry.settings if entry else None


def names_path(folder: Path) -> Path:
    return folder / LEDGER / "names.json"


def write_names(folder: Path, names: Sequence[str]) -> None:
    """Keep the model's class names, since records name only those that were detected."""
    write_whole(names_path(folder), json.dumps(list(names)).encode())


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
