"""Finding a job's images and videos in the files, folders, patterns and lists that it is given."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import ClassVar

from fastdet.files import OnFailure, SourceError, absolute, listed_paths, naming
from fastdet.media.suffixes import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from fastdet.store.own_files import OwnFiles
from fastdet.store.paths import DRAWING, FEED_MARK, KEPT_PICTURES
from fastdet_kernels.errors import FastdetError

_RESULT = re.compile(r"(.*)\.(jsonl(\.partial)?|csv|parquet|(coco|darknet)\.json)", re.DOTALL)


@dataclass(frozen=True)
class JobSource:
    """An image or a video that a job is to run."""

    path: Path
    name: Path
    """Where the source's results go below the output folder. It is unique in the job."""
    path_below: str
    """The path below the folder or pattern. `name` equals it, unless stored results differ."""
    shares_stem: bool = False
    """Another image's name differs only in its extension."""

    is_live: ClassVar[bool] = False
    """The source is a camera or a pipe."""

    @property
    def label(self) -> str:
        """The source's name in new records."""
        return str(self.path)

    @cached_property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES

    @cached_property
    def video_bytes(self) -> int:
        return self.path.stat().st_size if self.is_video and os.path.isfile(self.path) else 0  # noqa: PTH113


def find_sources(
    arguments: Iterable[str], on_failure: OnFailure
) -> tuple[list[JobSource], Counter[str]]:
    """Each file once, in order, and by extension how many files the folders and patterns left out.

    What cannot be listed is reported, and the rest goes on.
    """
    found: dict[Path, JobSource] = {}
    others: set[Path] = set()
    for argument in arguments:
        try:
            sources = _expand(argument, on_failure, others)
        except FastdetError as error:
            on_failure(SourceError(str(error), argument or "''"))
            continue
        for source in sources:
            found.setdefault(absolute(source.path), source)
    # Some file systems ignore case.
    sources = list(found.values())
    if len({str(source.name).casefold() for source in sources}) < len(sources):
        sources = _below_common_folder([source.path for source in sources])
    left_out = Counter(path.suffix.lower() for path in others if path not in found)
    return marking_shared_stems(sources), left_out


def marking_shared_stems(sources: list[JobSource]) -> list[JobSource]:
    stems = [os.path.splitext(x.name)[0].casefold() if not x.is_video else None for x in sources]  # noqa: PTH122
    uses = Counter(filter(None, stems))
    return [
        source if source.shares_stem == shared else replace(source, shares_stem=shared)
        for source, shared in zip(sources, (uses[x or ""] > 1 for x in stems), strict=True)
    ]


def inputs_at_risk(paths: Iterable[Path]) -> frozenset[Path]:
    """The real paths of those inputs whose names a result could have, and so overwrite."""
    return frozenset(
        Path(os.path.realpath(x)) for x in paths if not _is_media(x) or ".labels" in str(x)
    )


def check_not_input(path: Path, inputs: frozenset[Path]) -> None:
    real = Path(os.path.realpath(path))
    if real in inputs or (real.is_dir() and any(real in x.parents for x in inputs)):
        raise FastdetError(f"{path}: this is an input, so a result will not replace it")


def _expand(argument: str, on_failure: OnFailure, others: set[Path]) -> list[JobSource]:
    if not argument:  # An unset shell variable should not stand for the working folder.
        raise FastdetError("expected a path, got an empty argument")
    path = Path(argument)
    with naming(path):
        if path.is_dir():
            files = _media_among(_walk(path, on_failure), path, others)
            sources = [_source(file, file.relative_to(path)) for file in files]
        elif path.suffix.lower() == ".txt" and path.exists():
            sources = _below_common_folder(list(listed_paths(path)))
        elif path.exists() or glob.escape(argument) == argument:
            return [_source(path, Path(path.name))]
        else:
            # A folder that exists is meant as written, even if it is called "trip [2024]".
            fixed_part = next(x for x in path.parents if x.is_dir() or x == path.parents[-1])
            pattern = str(path.relative_to(fixed_part))
            matches = glob.glob(pattern, root_dir=fixed_part, recursive=True)  # noqa: PTH207
            found = (fixed_part / match for match in sorted(matches))
            files = _media_among(filter(os.path.isfile, found), fixed_part, others)
            sources = _below_common_folder(files, fixed_part)
    if not sources:
        raise FastdetError(f"{argument}: no images or videos found")
    return sources


def _walk(folder: Path, on_failure: OnFailure) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        on_failure(SourceError(f"{error.filename}: {error.strerror}", error.filename))

    visited = set()
    for parent, folders, files in os.walk(folder, onerror=unreadable, followlinks=True):
        real = Path(parent).resolve()
        if real in visited:  # A link leads back to it.
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(files))


def _media_among(files: Iterable[Path], top: Path, others: set[Path]) -> list[Path]:
    """The user's images and videos. Other files go to `others`, unless hidden or results.

    A report that is itself the `top` folder, and holds no other media, gives its clips and crops.
    """
    own, media, own_at_top = OwnFiles(top), [], []
    for file in files:
        is_in_pictures = file.parent.name == KEPT_PICTURES and file.parent != top
        if is_in_pictures and (file.parents[1] / FEED_MARK).exists():  # A camera's job kept it.
            continue
        maker = own.folder_that_lists(file)
        if _is_media(file):
            if maker is None:
                media.append(file)
            elif maker == top:
                own_at_top.append(file)
        elif not (maker or file.name.startswith(".") or _is_result(file)):
            others.add(absolute(file))
    return media or own_at_top


def _is_media(path: Path) -> bool:
    suffix = path.suffix.lower()
    known = suffix in IMAGE_SUFFIXES or suffix in VIDEO_SUFFIXES
    return known and not path.name.startswith(".") and not DRAWING.fullmatch(path.name)


def _is_result(path: Path) -> bool:
    if table := _RESULT.fullmatch(path.name):
        return table[1] == "images" or "." in table[1]
    return bool(DRAWING.fullmatch(path.name)) or path.parent.suffix == ".labels"


def _source(path: Path, name: Path) -> JobSource:
    return JobSource(path, name, name.as_posix())


def _below_common_folder(paths: list[Path], *folders: Path) -> list[JobSource]:
    """Sources named from the deepest folder that holds the paths, and holds or is each folder."""
    parts = [absolute(path).parts for path in paths]
    parents = *(each[:-1] for each in parts), *(absolute(folder).parts for folder in folders)
    levels = zip(*parents, strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    if not shared:  # Several Windows drives: their letters become folders.
        parts = [(re.sub(r"\W", "", each[0]), *each[1:]) for each in parts]
    return [_source(path, Path(*each[shared:])) for path, each in zip(paths, parts, strict=True)]
