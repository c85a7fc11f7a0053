"""Telling whether a source is still the file that its results came from."""

import hashlib
import os
import uuid
from functools import cached_property
from pathlib import Path

from fastdet.files import naming
from fastdet.interrupts import stop_if_interrupted

Identity = list[int | str]
"""A file's size, its modification time, and a digest of its two ends."""

_END_BYTES = 2**16


def size_and_ends(identity: Identity) -> tuple[int | str, ...]:
    """The parts of an identity that survive copying the file: all but the modification time."""
    return tuple(identity[::2])


class Fingerprint:
    """The identity of a file as it is now. The whole file is read only for `content`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.identity: Identity
        with naming(path):
            status = path.stat()
            self._size, self._is_pipe = status.st_size, not path.is_file()
            if self._is_pipe:  # A pipe never gives the same content twice.
                self.identity = [uuid.uuid4().hex]
                return
            with path.open("rb") as file:
                ends = hashlib.sha256(file.read(_END_BYTES))
                file.seek(max(0, status.st_size - _END_BYTES), os.SEEK_SET)
                ends.update(file.read(_END_BYTES))
        self.identity = [status.st_size, status.st_mtime_ns, ends.hexdigest()[:32]]

    @cached_property
    def content(self) -> str | None:
        """A digest of the whole file. None for a pipe, or a file that its two ends cover."""
        if self._is_pipe or self._size <= 2 * _END_BYTES:
            return None
        digest = hashlib.sha256()
        with naming(self._path), self._path.open("rb") as file:
            while block := file.read(2**22):
                stop_if_interrupted()
                digest.update(block)
        return digest.hexdigest()[:32]

    def resembles(self, identity: Identity) -> bool:
        return size_and_ends(identity) == size_and_ends(self.identity)

    def matches(self, identity: Identity, content: str | None) -> bool:
        """Whether the file is unchanged since this identity and content digest were stored."""
        return identity == self.identity or (self.resembles(identity) and content == self.content)
