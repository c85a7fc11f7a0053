"""The settings that a job's records depend on, as its output folder stores them."""

import hashlib
from pathlib import Path
from typing import Any

from fastdet.files import naming
from fastdet.media.choice import FrameChoice
from fastdet.models.model import Model
from fastdet.options import DetectOptions
from fastdet.store.ledger import digest_of, stored_settings

_OF_READING = "stride", "fps", "start", "end", "skip-still", "track", "range", "reduce-jpeg"


def of_detection(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings without those that only say how a source is read, such as which frames."""
    return {key: value for key, value in settings.items() if key not in _OF_READING}


def as_begun(folder: Path, model: Model, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `load` that a stored job of this model settles, where the user has not.

    The defaults for padding and precision may differ between releases, and between devices.
    """
    stored = stored_settings(folder)
    if not stored or stored["model"] != _digest_of_model(model, arguments):
        return {}
    settled: dict[str, Any] = {}
    if arguments.get("rect") is None and ("rect" in stored) != bool(model.input.stride):
        settled["rect"] = "rect" in stored
    if arguments.get("precision", "auto") == model.precision == "auto":
        settled["precision"] = stored["precision"]
    return settled


def _digest_of_model(model: Model, arguments: dict[str, Any]) -> str:
    digests = []
    for path in model.files:
        with naming(path), path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    bgr = model.reading.get("bgr", False)  # As the weights were read, with or without a flag.
    return digest_of([digests, arguments.get("overrides", ()), bgr])


def settings_of(
    model: Model,
    arguments: dict[str, Any],
    options: DetectOptions,
    choice: FrameChoice,
    skip_still: bool = False,
) -> dict[str, Any]:
    """A job's settings. A later release must give the same values for the same command."""
    reading = {key: value for key, value in model.reading.items() if key != "bgr"}
    later_keys = {"track": choice.track, "range": choice.value_range and list(choice.value_range)}
    later_keys |= reading | {"rect": bool(model.input.stride) or None}
    later_keys["skip-still"] = skip_still or None
    later_keys |= {"tile": options.tile, "reduce-jpeg": options.reduce_jpeg or None}
    later_keys["agnostic"] = options.agnostic or None
    later_keys["class-conf"] = list(options.class_conf) if options.class_conf else None
    return {
        "model": _digest_of_model(model, arguments),
        "names": digest_of(model.names),
        "size": list(model.input.size),
        "precision": arguments["precision"],
        "conf": options.conf,
        "iou": options.iou,
        "max-det": options.max_det,
        "classes": None if options.classes is None else list(options.classes),
        "stride": choice.stride,
        "fps": choice.fps,
        "start": choice.start,
        "end": choice.end,
        # Even a None under a new key would change the digest of a folder that is older than it.
        **{key: value for key, value in later_keys.items() if value is not None},
    }
