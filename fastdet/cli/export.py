"""`fastdet export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import fastdet
from fastdet.cli import flags


def export(
    model: Annotated[str, Option(help="A Darknet or SSD model, as for `fastdet detect`.")],
    weights: flags.Weights = None,
    names: flags.Names = None,
    data: flags.Data = None,
    size: flags.Size = None,
    bgr: flags.Bgr = False,
    settings: flags.Settings = None,
    out: Annotated[
        Path | None, Option(help="By default the model's name with .onnx, here.")
    ] = None,
) -> None:
    """Write a model as ONNX, with its decode and for any batch size."""
    names = flags.names_or_data(names, data)
    input_size, path = flags.parse_size(size), out or Path(f"{_stem(model)}.onnx")

    from fastdet.cli.console import Reporter

    with Reporter() as reporter:
        from fastdet.models.export import export_onnx

        if out is None and path.exists():
            raise fastdet.FastdetError(f"{path}: this exists. To replace it, name it with --out")
        detector = fastdet.load(
            model, weights, names,
            device="cpu", size=input_size, overrides=flags.parse_settings(settings), bgr=bgr,
        )  # fmt: skip
        export_onnx(detector.model, path)
        reporter.say(f"Saved {path}")


def _stem(model: str) -> str:
    return Path(model).stem if Path(model).is_file() else Path(model).name
