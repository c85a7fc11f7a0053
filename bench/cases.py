"""The shapes that an op is timed on, and the options that replace them with the user's own."""

from argparse import ArgumentTypeError
from pathlib import Path
from typing import NamedTuple

OPS = (
    "nms", "batched_nms", "padded_nms", "yolo_detect", "ssd_detect", "anchor_free_detect",
    "yolo_decode", "ssd_decode", "preprocess",
)  # fmt: skip
DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class Case(NamedTuple):
    """One group of rows. A field that is None has its default, and stays out of the name."""

    scene: str | None = None
    model: str | None = None
    pictures: str | None = None
    boxes: int | None = None
    batch: int | None = None
    size: tuple[int, int] | None = None
    classes: int | None = None
    dtype: str | None = None
    conf: float | None = None
    iou: float | None = None

    def __str__(self):
        forms = {
            "boxes": "{:,} boxes", "batch": "batch {}", "size": "{0[0]}x{0[1]}",
            "classes": "{} classes", "conf": "conf {}", "iou": "iou {}",
        }  # fmt: skip
        return ", ".join(
            Path(x).name if name in ("model", "pictures") else forms.get(name, "{}").format(x)
            for name, x in self._asdict().items()
            if x is not None
        )


def with_options(cases, fields, options):
    """The cases, with those of the user's `options` that name one of these `fields`."""
    own = {name: options[name] for name in fields if options.get(name) is not None}
    if "model" in own:  # Its heads take the place of the made-up ones.
        own |= {"scene": None, "classes": None, "boxes": own.get("boxes"), "size": options["size"]}
    elif "classes" in own:
        cases = [case for case in cases if case.scene != "trained"]
    return list(dict.fromkeys(case._replace(**own) for case in cases))


def any_given(options):
    return any(options[name] is not None for name in OPTIONS)


def count(text):
    if int(text) < 1:
        raise ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)


def size(text):
    height, _, width = text.partition("x")
    return count(height), count(width or height)


def threshold(text):
    if not 0 <= float(text) <= 1:
        raise ArgumentTypeError(f"expected 0 to 1, got {text}")
    return float(text)


def path(text):
    """Absolute, since a stage runs in the repository's folder. A model may be a name instead."""
    return str(Path(text).resolve()) if Path(text).exists() else text


OPTIONS = {
    "op": {"action": "append", "choices": OPS, "help": "time only this op; may be repeated"},
    "batch": {"type": count, "help": "images in a batch"},
    "size": {"type": size, "help": "the network's input, as 640 or HEIGHTxWIDTH"},
    "classes": {"type": count, "help": "the number of classes"},
    "boxes": {"type": count, "help": "boxes for nms and batched_nms; candidates for ssd_detect"},
    "dtype": {"choices": list(DTYPES), "help": "of the heads, or of the boxes and scores"},
    "conf": {"type": threshold, "help": "the threshold of scores"},
    "iou": {"type": threshold, "help": "the threshold of NMS"},
    "model": {"type": path, "help": "take the heads or boxes from this model"},
    "pictures": {"type": path, "help": "an image, or a folder of them, for --model to look at"},
}
