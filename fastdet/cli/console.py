"""Results on standard output, progress and messages on standard error, and the exit status."""

import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Self

import typer
from rich import progress
from rich.console import Console

from fastdet.addresses import without_secrets
from fastdet.files import SourceError
from fastdet.interrupts import Interrupted
from fastdet.wording import printable
from fastdet_kernels.errors import FastdetError

_SOME_FAILED, _WRONG_CALL, _PLUS_SIGNAL = 1, 2, 128


def print_result(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except BrokenPipeError:
        raise  # Typer ends quietly, as `| head` expects.
    except OSError as error:
        raise FastdetError(f"standard output: {error.strerror}") from error


class _Speed(progress.ProgressColumn):
    def render(self, task: progress.Task) -> str:
        return f"{task.speed or 0:,.1f} frames/s"


class Reporter:
    """Within it, a warning is one line, and a FastdetError is one line and an exit status."""

    def __init__(self, quiet: bool = False) -> None:
        """A `quiet` one shows only the error that ends it."""
        self.failed, self._quiet = list[str](), quiet
        self._console = Console(stderr=True, soft_wrap=True)
        self._bar: progress.Progress | None = None
        self._started = False

    def __enter__(self) -> Self:
        self._show_warning = warnings.showwarning
        warnings.showwarning = lambda message, *_, **__: self.say(f"warning: {message}")
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        warnings.showwarning = self._show_warning
        if isinstance(error, FastdetError):
            self._quiet = False
            self.say(f"error: {error}")
            raise typer.Exit(_SOME_FAILED if self._started else _WRONG_CALL)
        if isinstance(error, KeyboardInterrupt):
            self.say("Stopped")
            number = error.args[0] if isinstance(error, Interrupted) else signal.SIGINT
            raise typer.Exit(_PLUS_SIGNAL + number)
        if error is None and self.failed:
            raise typer.Exit(_SOME_FAILED)

    def say(self, message: str) -> None:
        if not self._quiet:
            self._console.out(printable(without_secrets(message)), highlight=False)

    def fail(self, error: SourceError) -> None:
        """Report one input's failure, after which the job goes on."""
        self.failed.append(str(error.args[1]))
        self.say(f"error: {error}")

    def update(self, done: int, total: int | None, counts: str = "") -> None:
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total, description=counts)

    @contextmanager
    def progress(self) -> Iterator[None]:
        """A bar, if there is a terminal to show it."""
        self._started = True
        columns = (
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            _Speed(),
            progress.TimeRemainingColumn(),
        )
        self._bar = progress.Progress(
            *columns,
            console=self._console,
            transient=True,
            # Results for the same terminal must be printed above the bar. Others stay on stdout.
            redirect_stdout=sys.stdout.isatty(),
            disable=self._quiet or not sys.stderr.isatty(),
        )
        self._bar.add_task("", total=None)
        with self._bar:
            yield
