"""Finding the files whose paths a dataset holds, even when they are another machine's paths."""

# ruff: noqa: PTH110, PTH111, PTH112, PTH208 (pathlib raises for a name that is too long)

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from fastdet_kernels.errors import FastdetError

_Parts = tuple[str, ...]

_MAX_PATH_LENGTH = 4096


class _Reading(NamedTuple):
    """A way to read a written folder: below `root`, without its first `dropped` parts."""

    root: Path
    dropped: int


class PathFinder:
    """The one rule by which the paths that are written in `source` are found.

    A path is tried as written, below each root. Failing that, it loses leading folders until the
    rest is below a root. The files of one folder stay together, and so do neighbouring folders, so
    a namesake never stands in for a missing file. A path with two readings is an error.

    Args:
        roots: The folders to look below, the likeliest first.
        named_root: A folder that the user named. Nothing is then looked for outside it.
        working_folder: A path may also start from the working folder, as in Darknet.
    """

    def __init__(
        self,
        source: Path,
        roots: Iterable[Path],
        named_root: Path | None = None,
        working_folder: bool = False,
    ) -> None:
        self._source, self._confined = source, named_root is not None
        self._roots = [named_root] if named_root else list(dict.fromkeys(roots))
        self._working_folder = working_folder
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, written: str) -> Path:
        return self.find_all([written])[0]

    def find_all(self, written: Sequence[str]) -> list[Path]:
        """Where each written path is on disk. A missing file gets the place where it should be."""
        paths = [self._split(text) for text in written]
        names: dict[_Parts, list[str]] = defaultdict(list)
        for parts in paths:
            names[parts[:-1]].append(parts[-1])
        readings = self._readings(names)
        folders = {x: self.below(root, *x[dropped:]) for x, (root, dropped) in readings.items()}
        found = [self.below(folders[parts[:-1]], parts[-1]) for parts in paths]
        owners: dict[Path, _Parts] = {}
        for parts, path in zip(paths, found, strict=True):
            other = owners.setdefault(path, parts)
            moved = readings[parts[:-1]].dropped or readings[other[:-1]].dropped
            if other[:-1] != parts[:-1] and moved and os.path.exists(path):
                raise FastdetError(
                    f"{self._source}: {Path(*other)} and {Path(*parts)} cannot both be {path}. "
                    "Keep the folders that tell them apart"
                )
        return found

    def below(self, folder: Path, *names: str) -> Path:
        """`folder` joined with `names`, each in the letter case and Unicode form of the disk."""
        for name in names:
            alike = [] if os.path.exists(folder / name) else self._alike(folder, name)
            folder /= alike[0] if len(alike) == 1 else name
        return folder

    def with_stem(self, stem: Path, suffixes: Iterable[str]) -> list[Path]:
        """The files named `stem` plus one of the suffixes, in any letter case."""
        alike = [name for x in suffixes for name in self._alike(stem.parent, stem.name + x)]
        exact = [name for name in alike if name.startswith(stem.name)]
        return [stem.parent / name for name in sorted(exact or alike)]

    def _alike(self, folder: Path, name: str) -> list[str]:
        """The entries of `folder` that equal `name`, apart from letter case and Unicode form."""
        if folder not in self._listings:
            self._listings[folder] = defaultdict(list)
            with suppress(OSError, ValueError):  # What cannot be listed has no files to find.
                for entry in os.listdir(folder):
                    self._listings[folder][comparable(entry)].append(entry)
        return self._listings[folder].get(comparable(name), [])

    def _split(self, written: str) -> _Parts:
        if "\0" in written or len(written) > _MAX_PATH_LENGTH:
            raise FastdetError(f"{self._source}: expected a path, got {written[:80]!r}")
        return Path(os.path.expanduser(portable(written))).parts or (".",)

    def _readings(self, names: dict[_Parts, list[str]]) -> dict[_Parts, _Reading]:
        """A reading for each written folder in `names`, which maps it to its files' names."""
        found = {folder: self._reading(folder, files) for folder, files in names.items()}
        by_start = {_shared_start(folder, x.dropped): x for folder, x in found.items() if x}
        readings = {}
        for folder, own in found.items():
            starts = (folder[:length] for length in range(_is_absolute(folder), len(folder) + 1))
            neighbours = next((by_start[x] for x in starts if x in by_start), None)
            missing = _Reading(self._roots[0], len(folder) if self._confined else 0)
            options = [x for x in (own, neighbours) if x]
            readings[folder] = min(options, key=lambda x: x.dropped, default=missing)
        return readings

    def _reading(self, folder: _Parts, names: list[str]) -> _Reading | None:
        """The reading under which `folder` holds one of `names`, or None. Two are an error."""

        def fitting(roots: Iterable[Path], drops: Sequence[int]) -> list[_Reading]:
            """For each root, the longest end of `folder` that holds one of the files."""
            ends = (
                next((_Reading(x, n) for n in drops if self._holds(x, folder[n:], names)), None)
                for x in roots
            )
            return [reading for reading in ends if reading]

        climbs = next((index for index, part in enumerate(folder) if part != ".."), len(folder))
        readings = []
        if not self._confined:
            readings += (
                fitting([Path()] * self._working_folder, [0]) + fitting(self._roots, [0])[:1]
            )
        if readings and climbs:  # Roboflow writes "../valid" for "valid".
            readings += fitting(self._roots[:1], [climbs])
        if not readings:
            moved = fitting(self._roots, range(climbs or _is_absolute(folder), len(folder) + 1))
            readings = moved[:1] + [x for x in moved if x.dropped < moved[0].dropped]
        places = [self.below(root, *folder[dropped:]) for root, dropped in readings]
        for other in places[1:]:
            if not other.samefile(places[0]):
                raise FastdetError(
                    f"{self._source}: {Path(*folder, names[0])} could be in {places[0].resolve()} "
                    f"or in {other.resolve()}. Write its full path there"
                )
        return readings[0] if readings else None

    def _holds(self, root: Path, folder: _Parts, names: list[str]) -> bool:
        """Whether `folder`, taken below `root`, holds any of `names`."""
        for part in folder:
            if not os.path.isdir(root := self.below(root, part)):
                return False
        return any(os.path.exists(self.below(root, name)) for name in names)


def portable(written: str) -> str:
    """A written path with forward slashes, and without the quotes of Windows' "Copy as path"."""
    return written.strip('"').replace("\\", "/")


def above(folder: Path) -> Path:
    """The parent folder, even of "." and ".."."""
    return Path(os.path.normpath(folder / ".."))


def roots_of(file: Path) -> list[Path]:
    """A file's folder, and the one above, from which Darknet is usually run."""
    return [file.parent, above(file.parent)]


def comparable(name: str) -> str:
    """A file's name without its letter case and Unicode form, which some disks ignore."""
    return unicodedata.normalize("NFC", name).casefold()


def _is_absolute(folder: _Parts) -> bool:
    return bool(folder and PureWindowsPath(folder[0]).anchor)


def _shared_start(folder: _Parts, dropped: int) -> _Parts:
    """The start of a written folder. Other folders with that start are its neighbours."""
    if not dropped and _is_absolute(folder):
        return folder[: max(2, len(folder) - 1)]
    return folder[:dropped]
