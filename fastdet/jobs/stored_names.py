"""Finding the results of a job's sources in a folder, under whatever names they were stored."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fastdet.files import absolute
from fastdet.jobs.sources import JobSource, marking_shared_stems
from fastdet.store import ledger
from fastdet.store.fingerprint import Fingerprint
from fastdet.store.inventory import StoredSource
from fastdet_kernels.errors import FastdetError


def under_stored_names(
    sources: Sequence[JobSource], stored: Sequence[StoredSource]
) -> list[JobSource]:
    """The sources, each renamed to the name of its stored results if it has any.

    A name depends on how a file is reached, and on the other files of a list or a job.
    """
    if not stored:
        return list(sources)
    by_name, by_location = {x.name: x for x in stored}, defaultdict[Path, list[Path]](list)
    for each in stored:
        by_location[each.location].append(each.name)
    names: dict[JobSource, Path] = {}
    taken: set[str] = set()
    for source in sources:
        if own := by_location.get(absolute(source.path)):
            names[source] = source.name if source.name in own else own[0]
            taken.update(map(_folded, own))
    for source in sources:
        name = None if source in names else _name_before_a_move(source, by_name)
        if name and _folded(name) not in taken:
            names[source] = name
            taken.add(_folded(name))
    in_use = taken | {_folded(x) for x in (*by_name, *(source.name for source in sources))}
    for source in sources:
        if source not in names and _folded(source.name) in taken:  # It takes a longer name instead.
            longer = _tails(source.path)[len(source.name.parts) :]
            spare = source.name.with_stem(f"{source.name.stem}~{ledger.digest_of(source.label)}")
            names[source] = next((x for x in longer if _folded(x) not in in_use), spare)
            in_use.add(_folded(names[source]))
    return marking_shared_stems([replace(x, name=names.get(x, x.name)) for x in sources])


def _name_before_a_move(source: JobSource, by_name: dict[Path, StoredSource]) -> Path | None:
    """The name of stored results that match the source's content and the end of its path."""
    candidates = [by_name[name] for name in _tails(source.path) if name in by_name]
    if all(x.name == source.name for x in candidates):
        return None
    with suppress(FastdetError):  # The job will report a source that cannot be read.
        fingerprint = Fingerprint(source.path)
        for each in sorted(candidates, key=lambda x: x.name != source.name):
            if source.name in _tails(each.label) and fingerprint.resembles(each.entry.identity):
                return each.name
    return None


def _tails(path: Path) -> list[Path]:
    """Each name that a file could be given, from the shortest."""
    parts = absolute(path).parts
    return [Path(*parts[-count:]) for count in range(1, len(parts))]


def _folded(name: Path) -> str:
    return str(name).casefold()  # Some file systems ignore case.
