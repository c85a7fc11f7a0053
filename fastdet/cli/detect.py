"""The arguments of `fastdet detect`."""

import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fastdet.catalogue import DEFAULT_MODEL
from fastdet.cli import flags
from fastdet.media.choice import FrameChoice
from fastdet.options import (
    DEFAULT_CONF,
    DEFAULT_IOU,
    DEFAULT_ROLL,
    MOST_IN_A_BATCH,
    MOST_WORKERS,
    Format,
)


def detect(
    sources: Annotated[
        list[str],
        Argument(help="Images, videos, folders, patterns, .txt lists, cameras, or - for a pipe."),
    ],
    model: Annotated[str, Option(help=flags.MODEL_HELP)] = DEFAULT_MODEL,
    weights: flags.Weights = None,
    names: flags.Names = None,
    data: flags.Data = None,
    conf: Annotated[
        str, Option(help="Keep scores above this. Classes can have their own: person=0.5,0.25.")
    ] = str(DEFAULT_CONF),
    iou: Annotated[float, Option(min=0, max=1, help="The NMS threshold.")] = DEFAULT_IOU,
    agnostic: flags.Agnostic = False,
    max_det: flags.MaxDet = None,
    classes: flags.Classes = None,
    tile: flags.Tile = None,
    reduce_jpeg: flags.ReduceJpeg = False,
    size: flags.Size = None,
    layout: flags.Layout = None,
    normalise: flags.Normalise = None,
    rect: flags.Rect = None,
    device: Annotated[
        str,
        Option(help="auto, cpu, cuda or cuda:N. Several, such as cuda:0,cuda:1, share the files."),
    ] = "auto",
    precision: flags.Precision = "auto",
    backend: flags.Backend = "auto",
    cuda_graphs: flags.CudaGraphs = True,
    bgr: flags.Bgr = False,
    settings: flags.Settings = None,
    out: Annotated[
        Path | None, Option(help="Save here instead of printing. The same command then resumes.")
    ] = None,
    format: Annotated[
        Format | None, Option(help="By default a table, or with --out JSON Lines.")
    ] = None,
    draw: Annotated[
        bool, Option("--draw", help="Save annotated copies, in --out or else ./fastdet-out.")
    ] = False,
    labels: flags.Labels = True,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace results of other settings or changed sources.")
    ] = False,
    roll: Annotated[
        int, Option(min=1, help="The seconds of a camera that each file in --out covers.")
    ] = DEFAULT_ROLL,
    pictures: Annotated[
        bool, Option(help="Keep a few frames of each arrival at a camera, in --out.")
    ] = True,
    stride: Annotated[int, Option(min=1, help="Take every Nth frame of a video.")] = 1,
    fps: Annotated[float | None, Option(help="Take this many frames a second.")] = None,
    start: Annotated[str, Option(help="Where to begin: 90, 1:30 or 0:01:30.5.")] = "0",
    end: Annotated[str | None, Option(help="Where to stop.")] = None,
    skip_still: Annotated[
        bool,
        Option("--skip-still", help="Repeat the last detections where a video has not changed."),
    ] = False,
    track: Annotated[
        int | None, Option(min=0, help="Which picture track of a video that has several, from 0.")
    ] = None,
    value_range: flags.Range = None,
    batch_size: Annotated[
        int | None, Option(min=1, max=MOST_IN_A_BATCH, help="Frames in the network at once.")
    ] = None,
    workers: Annotated[
        int | None,
        Option(min=1, max=MOST_WORKERS, help="Files, or parts of a long video, to decode at once."),
    ] = None,
    ray: Annotated[
        str | None, Option(help="A Ray cluster's address, auto to find one, or local to start one.")
    ] = None,
) -> None:
    """Find objects in images and videos.

    The exit status is 0 when done, 1 if some input failed, and 2 for a wrong call.
    """
    devices = [name.strip() for name in device.split(",")]
    if out is not None and format == "table":
        raise typer.BadParameter("a table is only printed, not saved", param_hint="--format")
    if out is None and (format in ("parquet", "yolo") or ray or len(devices) > 1):
        raise typer.BadParameter(
            "parquet, yolo, --ray and several devices need a folder", param_hint="--out"
        )
    names = flags.names_or_data(names, data)
    overrides = flags.parse_settings(settings)
    arguments = {
        "model": model, "weights": weights, "names": names, "precision": precision,
        "size": flags.parse_size(size), "backend": backend, "overrides": overrides, "bgr": bgr,
        "layout": layout, "normalise": normalise, "rect": rect, "cuda_graphs": cuda_graphs,
    }  # fmt: skip
    span = _seconds(start, "--start"), None if end is None else _seconds(end, "--end")
    black_and_white, thresholds = flags.parse_range(value_range), flags.parse_conf(conf)

    from fastdet.cli.console import Reporter

    with Reporter() as reporter:
        from fastdet.cli.run import Request, run_detection

        request = Request(
            sources=sources, model=arguments, classes=classes, agnostic=agnostic,
            conf=thresholds, iou=iou, max_det=max_det, tile=tile, reduce_jpeg=reduce_jpeg,
            choice=FrameChoice(stride, fps, *span, track, black_and_white), skip_still=skip_still,
            devices=devices, ray=ray, batch_size=batch_size, workers=workers,
            out=out, format=format or ("jsonl" if out else "table"), draw=draw, labels=labels,
            overwrite=overwrite, roll=roll, pictures=pictures,
        )  # fmt: skip
        run_detection(request, reporter)


def _seconds(text: str, flag: str) -> float:
    if not re.fullmatch(r"(\d{1,9}:){0,2}(\d{1,9}(\.\d*)?|\.\d+)", text):
        raise typer.BadParameter(f"expected 90, 1:30 or 0:01:30.5, got {text!r}", param_hint=flag)
    parts = reversed(text.split(":"))
    return round(sum(float(part) * 60.0**place for place, part in enumerate(parts)), 6)
