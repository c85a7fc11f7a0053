"""The `fastdet` command. Torch is imported only once a command runs, to keep `--help` quick."""

import gc
import os
import sys
import threading
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from fastdet.addresses import without_secrets
from fastdet.cli.demo import demo
from fastdet.cli.detect import detect
from fastdet.cli.doctor import doctor
from fastdet.cli.evaluate import evaluate
from fastdet.cli.export import export
from fastdet.cli.models import models
from fastdet.cli.report import convert, report
from fastdet.imports import advice
from fastdet.threads import CAMERA_THREAD


class _Commands(TyperGroup):
    """A usage error quotes the argument at fault, which may be a camera's address."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if isinstance(message := getattr(error, "message", None), str):
                vars(error)["message"] = without_secrets(message)
            raise


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo)
app.command(no_args_is_help=True)(detect)
app.command(no_args_is_help=True)(report)
app.command(no_args_is_help=True)(convert)
# An override such as "TEST.MAX_PER_IMAGE -1" looks like an option.
app.command("eval", no_args_is_help=True, context_settings={"ignore_unknown_options": True})(
    evaluate
)
app.command(no_args_is_help=True)(export)
app.command()(models)
app.command()(doctor)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"fastdet {version('fastdet')}")
        raise typer.Exit


@app.callback()
def overview(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Object detection with YOLO and SSD models."""


def main() -> None:
    # Importing PyTorch and Numba makes objects by the hundred thousand, and none is garbage.
    gc.set_threshold(50_000, 20)
    try:
        app(prog_name="fastdet")
    except SystemExit as ending:
        if any(thread.name == CAMERA_THREAD for thread in threading.enumerate()):
            # Every file is closed by now, and a normal exit would wait for a silent camera.
            sys.stderr.flush()
            os._exit(int(ending.code or 0))
        raise
    except Exception as error:
        if os.environ.get("FASTDET_DEBUG"):
            raise
        unexpected = f"unexpected {without_secrets(repr(error))}. Set FASTDET_DEBUG=1 to see where"
        sys.exit(f"error: {(isinstance(error, ImportError) and advice(error)) or unexpected}")
    finally:
        gc.freeze()  # Or Python would sweep them all at exit.
