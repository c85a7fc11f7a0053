"""The flags that the commands share."""

import re
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer import Option

from fastdet import options

MODEL_HELP = "An .onnx, .cfg, .yaml or .pth file, or a name from `fastdet models`."

Weights = Annotated[str | None, Option(help="By default, the file beside the model.")]
Names = Annotated[str | None, Option(help="A file, coco or voc. By default, the model's own.")]
Data = Annotated[str | None, Option(help="A Darknet .data file or a data.yaml, for its names.")]
MaxDet = Annotated[int | None, Option(min=1, help="Keep only each image's best.")]
Classes = Annotated[
    list[str] | None, Option(help="Names or numbers to keep, such as dog,car or 0,2.")
]
Agnostic = Annotated[
    bool, Option("--agnostic", help="Let boxes of different classes suppress each other.")
]
Size = Annotated[
    str | None, Option(help="The input of a Darknet or dynamic ONNX model: 608, or HEIGHTxWIDTH.")
]
Layout = Annotated[
    options.Layout | None, Option(help="Of an ONNX model's output, where its file leaves doubt.")
]
Normalise = Annotated[
    options.Scaling | None, Option(help="How an ONNX model's input is scaled, if not as usual.")
]
Rect = Annotated[
    bool | None,
    Option(help="Pad pictures only to the stride. By default, for dynamic ONNX files."),
]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[
    options.Precision, Option(help="auto is fp16 on a GPU, else fp32. On a CPU, int16 is faster.")
]
Backend = Annotated[options.Backend, Option(help="The kernels around the network.")]
Settings = Annotated[
    list[str] | None, Option("--set", help="KEY=VALUE in place of an SSD config's.")
]
Bgr = Annotated[bool, Option("--bgr", help="The SSD weights were trained on BGR images.")]
CudaGraphs = Annotated[bool, Option(help="On a GPU, replay each batch as one CUDA graph.")]
Tile = Annotated[
    int | None,
    Option(min=options.SMALLEST_TILE, help="Also look at squares of this size, for small objects."),
]
ReduceJpeg = Annotated[
    bool, Option("--reduce-jpeg", help="Decode large JPEG files smaller, which is faster.")
]
Labels = Annotated[bool, Option(help="With --draw, write each box's class and score.")]
Range = Annotated[
    str | None,
    Option("--range", metavar="LOW,HIGH", help="Black and white, in files of over 8 bits."),
]


def names_or_data(names: str | None, data: str | None) -> str | None:
    if names and data:
        raise typer.BadParameter("give it or --names, not both", param_hint="--data")
    return data or names


def parse_range(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise typer.BadParameter(f"expected LOW,HIGH, got {text!r}", param_hint="--range") from None
    return low, high


def parse_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,9})(?:[xX,](\d{1,9}))?", text)
    if not match:
        raise typer.BadParameter(f"expected 608 or HEIGHTxWIDTH, got {text!r}", param_hint="--size")
    return int(match[1]), int(match[2] or match[1])


def parse_settings(settings: list[str] | None) -> tuple[str, ...]:
    return tuple(part for setting in settings or () for part in setting.partition("=")[::2])


def parse_conf(text: str) -> float | dict[str, float]:
    """From 0.25, or from person=0.5,0.25. A number without a class is for all the others."""
    # A comma that follows no number is a part of a class's name.
    item, conf = r"\s*(?:(.+?)\s*=)??\s*([\d.]+(?:[eE]-?\d+)?)\s*(?:,(?!$)|$)", dict[str, float]()
    rest = text
    with suppress(ValueError):
        while (match := re.match(item, rest)) and (key := match[1] or "*") not in conf:
            conf[key], rest = float(match[2]), rest[match.end() :]
    if rest or not conf or max(conf.values()) > 1:
        raise typer.BadParameter(
            f"expected a number from 0 to 1, or one for each class as in person=0.5,0.25, got "
            f"{text!r}",
            param_hint="--conf",
        )
    return conf["*"] if [*conf] == ["*"] else conf


def numbered(conf: float | dict[str, float], names: tuple[str, ...]) -> float | dict[Any, float]:
    """`parse_conf`'s result, with the classes that were given by number as numbers."""
    if not isinstance(conf, dict):
        return conf
    return {_name_or_number(word, names): value for word, value in conf.items()}


def _name_or_number(word: str, names: tuple[str, ...]) -> int | str:
    return int(word) if word.isdecimal() and word not in names else word


def parse_classes(texts: list[str] | None, names: tuple[str, ...]) -> list[int | str] | None:
    if not texts:
        return None
    items = [
        item.strip() for text in texts for item in ([text] if text in names else text.split(","))
    ]
    return [_name_or_number(item, names) for item in items]
