"""`fastdet eval`, which also takes the flags of lufficc/SSD's eval_ssd.py."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import fastdet
from fastdet.cli import flags
from fastdet.files import naming
from fastdet.options import Metric

_LUFFICC_FOLDER = Path("eval_results")


def evaluate(
    overrides: Annotated[
        list[str] | None, Argument(help="KEY VALUE pairs in place of an SSD config's.")
    ] = None,
    model: Annotated[str | None, Option(help=flags.MODEL_HELP)] = None,
    data: Annotated[
        str | None,
        Option(help="A .data, data.yaml or COCO .json, a folder, or a name like voc_2007_test."),
    ] = None,
    images: Annotated[Path | None, Option(help="The folder of images, if not the usual.")] = None,
    split: Annotated[str | None, Option(help="By default test, val or valid.")] = None,
    metric: Annotated[Metric, Option(help="voc is all-point mAP, and voc07 is 11-point.")] = "auto",
    out: Annotated[Path | None, Option(help="Save metrics, detections and plots here.")] = None,
    weights: flags.Weights = None,
    names: flags.Names = None,
    conf: Annotated[
        str | None, Option(help="As for detect. By default the family's, 0.001 to 0.01.")
    ] = None,
    iou: Annotated[float | None, Option(min=0, max=1, help="For NMS. Usually 0.45.")] = None,
    agnostic: flags.Agnostic = False,
    max_det: flags.MaxDet = None,
    classes: flags.Classes = None,
    at_conf: Annotated[
        float | None, Option(min=0, max=1, help="Count mistakes at this score. By default 0.25.")
    ] = None,
    at_iou: Annotated[
        float, Option(min=0, max=1, help="The overlap at which those counts call a box right.")
    ] = 0.5,
    tile: flags.Tile = None,
    reduce_jpeg: flags.ReduceJpeg = False,
    value_range: flags.Range = None,
    size: flags.Size = None,
    layout: flags.Layout = None,
    normalise: flags.Normalise = None,
    rect: flags.Rect = None,
    device: flags.Device = "auto",
    precision: flags.Precision = "auto",
    backend: flags.Backend = "auto",
    cuda_graphs: flags.CudaGraphs = True,
    bgr: flags.Bgr = False,
    # Only lufficc's scripts need these: --model, --out with a folder for each dataset, and the GPU.
    config_file: Annotated[str | None, Option(hidden=True)] = None,
    output_dir: Annotated[Path | None, Option("--output_dir", "--output-dir", hidden=True)] = None,
    local_rank: Annotated[
        int | None, Option("--local_rank", "--local-rank", min=0, hidden=True)
    ] = None,
) -> None:
    """Measure a model's average precision. Under torchrun, the ranks share the images.

    The exit status is 0 when done, 1 for a fault in the dataset, and 2 for a wrong call.
    """
    for word in overrides or ():
        if re.match(r"-[^\d.]", word):
            raise typer.BadParameter(f"no such option: {word}")
    if model is None and config_file is None:
        raise typer.BadParameter("name the model to measure", param_hint="--model")
    if model and config_file:
        raise typer.BadParameter("give either this or --config-file", param_hint="--model")
    if out and output_dir:
        raise typer.BadParameter("give either this or --output_dir", param_hint="--out")
    if config_file and not out:
        output_dir = output_dir or _LUFFICC_FOLDER
    if local_rank is not None:
        os.environ["LOCAL_RANK"] = str(local_rank)
    leader, input_size = os.environ.get("RANK", "0") == "0", flags.parse_size(size)
    thresholds = None if conf is None else flags.parse_conf(conf)

    from fastdet.cli.console import Reporter, print_result
    from fastdet.media.choice import checked_range

    with Reporter(quiet=not leader) as reporter:
        black_and_white = checked_range(flags.parse_range(value_range))
        detector = fastdet.load(
            str(model or config_file), weights, names, device=device, precision=precision,
            size=input_size, backend=backend, overrides=overrides or (), bgr=bgr,
            layout=layout, normalise=normalise, rect=rect, cuda_graphs=cuda_graphs,
        )  # fmt: skip
        wanted = flags.parse_classes(classes, detector.names)
        own_conf = None if thresholds is None else flags.numbered(thresholds, detector.names)
        # Making the options checks them, before any work.
        detector.options(own_conf or 0, iou or 0, max_det, wanted, tile, reduce_jpeg)
        datasets = (data,) if data else detector.model.evaluation.datasets
        if not datasets:
            raise typer.BadParameter("the model names no dataset of its own", param_hint="--data")
        for dataset in datasets:
            folder = output_dir or out
            if folder and (output_dir or len(datasets) > 1):
                folder /= Path(dataset).resolve().stem
            if folder:  # Now, rather than failing after the work.
                with naming(folder):
                    folder.mkdir(parents=True, exist_ok=True)
            with reporter.progress():
                result = fastdet.evaluate(
                    detector, dataset, images=images, split=split, metric=metric,
                    conf=own_conf, iou=iou, agnostic=agnostic, max_det=max_det, classes=wanted,
                    tile=tile, reduce_jpeg=reduce_jpeg, at_conf=at_conf, at_iou=at_iou,
                    value_range=black_and_white, progress=reporter.update,
                )  # fmt: skip
            if leader:
                if folder:
                    result.save(folder)
                    reporter.say(f"Saved in {folder}")
                print_result(f"{result}\n")
