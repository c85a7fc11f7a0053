"""Finding, reading and writing users' files, with errors that name the file and the cause."""

import errno
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from fastdet.addresses import without_secrets
from fastdet_kernels.errors import FastdetError

StrPath = str | PathLike[str]

# What a failed download leaves in a model's place.
_STAND_INS = {
    rb"\Z": "the file is empty. Download or copy it again",
    rb"version https://git-lfs": "this is a Git LFS pointer. Run `git lfs pull` to get the file",
    rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": (
        "this is a web page. Download the file itself, through the page's raw or download link"
    ),
}


class SourceError(FastdetError):
    """The failure of one source among many. Its arguments are the message and the source."""

    def __str__(self) -> str:
        return str(self.args[0])


OnFailure = Callable[[SourceError], None]


@contextmanager
def naming(path: StrPath) -> Iterator[None]:
    """Turn an `OSError` in the block into a `FastdetError` that names `path`."""
    try:
        yield
    except OSError as error:
        # A traceback would show the cause's own text, which no filter passes.
        cause = error if without_secrets(str(error)) == str(error) else None
        raise FastdetError(f"{path}: {error.strerror or error}") from cause


def check_not_stand_in(path: Path) -> None:
    """Raise if the file is empty, a Git LFS pointer or a web page."""
    with naming(path), path.open("rb") as file:
        start = file.read(256)
    for pattern, problem in _STAND_INS.items():
        if re.match(pattern, start, re.IGNORECASE):
            raise FastdetError(f"{path}: {problem}")


def beside(path: Path, *suffixes: str) -> Path | None:
    """The first file that differs from `path` only in having one of these suffixes."""
    others = (path.with_suffix(spelling) for x in suffixes for spelling in (x, x.upper()))
    return next((other for other in others if other.exists()), None)


def locate(written: str, *folders: Path) -> Path:
    """Find a listed path below the working folder, as Darknet does, or below one of `folders`."""
    if "\0" in written:
        raise FastdetError(f"expected a path, got {written[:80]!r}")
    # Windows' "Copy as path" adds quotes, and its lists travel to other systems.
    spellings = dict.fromkeys((written, written.strip('"').replace("\\", "/")))
    places = (folder / spelling for folder in (Path(), *folders) for spelling in spellings)
    return next(filter(os.path.isfile, places), Path(written.strip('"')))


def listed_paths(listing: Path, *folders: Path) -> Iterator[Path]:
    """The files that a list names, one a line. Blank lines and comments are skipped."""
    for line in filter(None, read_lines(listing, max_mib=1024)):
        if os.path.isfile(path := locate(line, listing.parent, *folders)):  # noqa: PTH113
            yield path
        elif not line.startswith("#"):
            yield Path(without_secrets(str(path)))  # The line may be a camera's address.


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path, durable: bool = False, unique: bool = False) -> Iterator[Path]:
    """A temporary path to write a file or folder to. It becomes `path` if the block succeeds.

    Args:
        durable: Flush the file to disk before renaming it, which is too slow for many small ones.
        unique: Use a random temporary name, since other processes may be writing `path` too.
    """
    # By default the name is the same each time, so a retry clears what a killed process left.
    token = hashlib.sha256(os.urandom(16) if unique else os.fsencode(path.name)).hexdigest()[:16]
    partial = path.with_name(f".{token}.partial")
    with naming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(partial)
        try:
            yield partial
            if durable:
                with partial.open("r+b") as file:
                    os.fsync(file.fileno())
            partial.replace(path)
        except BaseException:
            remove(partial)
            raise


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def read_lines(path: Path, max_mib: int) -> list[str]:
    """The lines of a text file, without the space around them."""
    return [line.strip() for line in read_text(path, max_mib).split("\n")]


def read_text(path: Path, max_mib: int) -> str:
    with naming(path):
        size = path.stat().st_size
        if size > max_mib << 20:
            raise FastdetError(
                f"{path}: expected at most {max_mib} MiB of text, got {size:,} bytes"
            )
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise FastdetError(
                f"{path}, line {line}: expected UTF-8 text, got byte "
                f"{error.object[error.start]:#04x}. If this is a text file, save it as UTF-8"
            ) from error


def is_disk_full(error: FastdetError) -> bool:
    """Whether `naming` raised `error` for a lack of space or quota."""
    return getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


def absolute(path: Path) -> Path:
    # Unlike `resolve`, this keeps the names of links.
    return Path(os.path.abspath(path))  # noqa: PTH100
