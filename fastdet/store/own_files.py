"""Telling the files that reports and datasets wrote from the user's files beside them."""

import csv
import json
from contextlib import suppress
from itertools import product
from pathlib import Path

from fastdet.store.paths import OWN_FILES

SPLITS = "train", "val"


class OwnFiles:
    """The files that reports and datasets have listed as theirs, in `top` and below it."""

    def __init__(self, top: Path) -> None:
        self._top, self._listings = top, dict[Path, list[tuple[Path, set[str]]]]()

    def folder_that_lists(self, file: Path) -> Path | None:
        for folder, names in self._listings_over(file.parent):
            if file.relative_to(folder).as_posix() in names:
                return folder
        return None

    def _listings_over(self, folder: Path) -> list[tuple[Path, set[str]]]:
        if folder not in self._listings:
            is_last = folder in (self._top, folder.parent)
            above, names = [] if is_last else self._listings_over(folder.parent), _listed_in(folder)
            if is_last:  # A dataset that was named itself is meant to be read.
                names = {x for x in names if not x.startswith("images/")}
            self._listings[folder] = [*above, (folder, names)] if names else above
        return self._listings[folder]


def read_listing(folder: Path) -> set[str]:
    """The names in a folder's `OWN_FILES`, if it has one."""
    names = set()
    with suppress(FileNotFoundError), (folder / OWN_FILES).open("rb") as lines:
        for line in lines:
            with suppress(ValueError):  # A kill can cut a line short.
                names.add(str(json.loads(line)))
    return names


def _listed_in(folder: Path) -> set[str]:
    names = set[str]()
    with suppress(OSError):
        names = read_listing(folder)
    if "origins.csv" in names:  # A dataset lists its pictures there.
        names |= {"data.yaml", *(f"annotations/instances_{x}.json" for x in SPLITS)}
        with (
            suppress(OSError, csv.Error),
            (folder / "origins.csv").open(encoding="utf-8", errors="replace", newline="") as table,
        ):
            for row in filter(None, csv.reader(table)):
                # A name that a spreadsheet would run has an apostrophe before it.
                for name, split in product((row[0], row[0].removeprefix("'")), SPLITS):
                    names.add(f"images/{split}/{name}")
                    names.add(f"labels/{split}/{name.removesuffix('.jpg')}.txt")
    return names
