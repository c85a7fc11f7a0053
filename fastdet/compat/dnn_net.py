"""OpenCV 4's `Net`, for Darknet files."""

import tempfile
import time
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from fastdet import ops
from fastdet.detector import Detector
from fastdet.files import StrPath
from fastdet.inference.engine.devices import choose_precision
from fastdet.inference.placement import place
from fastdet.models.darknet import read_architecture
from fastdet.models.darknet.heads import Head
from fastdet.models.darknet.loading import darknet_model
from fastdet.models.darknet.weights import read_weights
from fastdet.ops.unpadded import every_survivor
from fastdet.options import Precision
from fastdet_kernels.errors import FastdetError

OPENCV: dict[str, Any] = dict(vars(cv2.dnn))
"""The contents of `cv2.dnn`, from before `install` replaces any."""
# OpenCV's defaults for a head's `thresh` and `nms_threshold`, by the section's name.
_HEAD_DEFAULTS = {"region": (0.001, 0.4)}
_YOLO_DEFAULTS = (0.2, 0.0)


def readNetFromDarknet(
    cfgFile: Any = None, darknetModel: Any = None, *, bufferCfg: Any = None, bufferModel: Any = None
) -> "Net":
    """Load a network. The cfg and the weights are both paths, or both buffers of bytes."""
    cfg = bufferCfg if cfgFile is None else cfgFile
    weights = bufferModel if darknetModel is None else darknetModel
    if isinstance(cfg, str | PathLike):
        return Net(Path(cfg), weights or None)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "buffer.cfg")
        path.write_bytes(cfg)
        path.with_suffix(".weights").write_bytes(b"" if weights is None else weights)
        return Net(path, None)


def readNet(*arguments: Any, **named: Any) -> Any:
    """Load a cfg and its weights, in either order. Other frameworks' files go to OpenCV."""
    given = dict(zip(("framework", "bufferModel", "bufferConfig"), arguments, strict=False)) | named
    has_buffer = not isinstance(given.get("bufferModel", ""), str | PathLike)
    if has_buffer and str(given.get("framework")).lower() == "darknet":
        return readNetFromDarknet(given.get("bufferConfig"), given["bufferModel"])
    given = dict(zip(("model", "config", "framework"), arguments, strict=False)) | named
    if files := darknet_files(given.get("model"), given.get("config"), given.get("framework")):
        return readNetFromDarknet(*files)
    return OPENCV["readNet"](*arguments, **named)


def darknet_files(first: Any, second: Any, framework: Any = "") -> tuple[Any, Any] | None:
    """The two arguments as (cfg, weights), or None if they are not Darknet's files."""
    kinds = [
        Path(x).suffix.lower() if isinstance(x, str | PathLike) else "" for x in (first, second)
    ]
    if kinds[0] == ".cfg" or kinds[1] == ".weights":
        return first, second
    is_darknet = isinstance(framework, str) and framework.lower() == "darknet"
    return (second, first) if is_darknet or kinds[0] == ".weights" or kinds[1] == ".cfg" else None


class Net:
    """A network with a named layer for each of the cfg's. Only the heads give outputs."""

    def __init__(self, cfg: Path, weights: StrPath | None) -> None:
        architecture = read_architecture(cfg)
        weights = Path(weights or cfg.with_suffix(".weights"))
        self._model = darknet_model(architecture, read_weights(weights, architecture))
        self._names, self.heads = [], {}
        for index, layer in enumerate(architecture.layers):
            kind = "yolo" if isinstance(layer.operation, Head) else layer.section.name
            name = "detection_out" if layer.section.name == "region" else f"{kind}_{index}"
            self._names.append(name.replace("convolutional", "conv"))
            if isinstance(layer.operation, Head):
                floor, iou = _HEAD_DEFAULTS.get(layer.section.name, _YOLO_DEFAULTS)
                number = layer.section.number
                self.heads[name] = number("thresh", floor), number("nms_threshold", iou)
        self._device_and_precision: tuple[str, Precision] = "auto", "auto"
        self._detector: Detector | None = None
        self._blob: np.ndarray | None = None
        self._ticks = 0

    def empty(self) -> bool:
        return False

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(self._names)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self.heads)

    def getUnconnectedOutLayers(self) -> np.ndarray:
        return np.array([self.getLayerId(name) for name in self.heads], np.int32)

    def getLayerId(self, layer: str) -> int:
        return self._names.index(layer) + 1 if layer in self._names else -1

    def getLayer(self, layerId: int | str = 0, *, layerName: str = "") -> SimpleNamespace:
        layer = layerName or layerId
        name = layer if isinstance(layer, str) else ["_input", *self._names][layer]
        kind = "Region" if name in self.heads else "Darknet"
        return SimpleNamespace(name=name, type=kind, outputNameToIndex=lambda _: -1)

    def getPerfProfile(self) -> tuple[int, np.ndarray]:
        """The last run's time in OpenCV's ticks, and zeros for the time of each layer."""
        return self._ticks, np.zeros(len(self._names))

    def enableFusion(self, fusion: bool) -> None:
        """Does nothing: layers are always fused."""

    def enableWinograd(self, useWinograd: bool) -> None:
        """Does nothing: fastdet chooses how each convolution is computed."""

    def setPreferableBackend(self, backendId: int) -> None:
        """Does nothing: `setPreferableTarget` alone chooses the device."""

    def setPreferableTarget(self, targetId: int) -> None:
        """Choose the device and precision. As in OpenCV, the CPU stands in for a missing GPU."""
        targets = {value: name for name, value in OPENCV.items() if name.startswith("DNN_TARGET_")}
        name = targets.get(targetId, "")
        device = "cpu" if "CPU" in name else "auto"
        self._device_and_precision, self._detector = (
            (device, "auto" if "FP16" in name else "fp32"),
            None,
        )

    def setInput(
        self,
        blob: np.ndarray | cv2.UMat,
        name: str = "",
        scalefactor: float = 1.0,
        mean: Any = None,
    ) -> None:
        self._blob = np.array(as_array(blob), np.float32)
        if mean is not None:
            self._blob -= np.pad(np.ravel(mean), (0, 4))[: self._blob.shape[1], None, None]
        if scalefactor != 1:
            self._blob *= scalefactor

    def forward(
        self,
        *arguments: Any,
        outputName: str | None = None,
        outBlobNames: Sequence[str] | None = None,
        outputBlobs: Any = None,
    ) -> np.ndarray | tuple[np.ndarray, ...]:
        """Rows of relative cx, cy, w, h, objectness, then scores that include the objectness.

        OpenCV has three forms: `forward([outputName])` gives an array, while
        `forward(outBlobNames[, outputBlobs])` and `forward(outputBlobs[, outputName])` give tuples.
        """
        first, second, *_ = *arguments, None, None
        if outBlobNames is None and not isinstance(first, str | None):
            outBlobNames = [name for name in first if isinstance(name, str)] or None
        if outBlobNames is not None:
            return self._outputs(outBlobNames)
        name = outputName or (first if isinstance(first, str) else second) or list(self.heads)[-1]
        if not isinstance(name, str):
            return self._outputs(name)
        bare = isinstance(first, str | None) and second is None and outputBlobs is None
        return self._outputs([name])[0] if bare else self._outputs([name])

    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[np.ndarray], ...]:
        return tuple((output,) for output in self._outputs(outBlobNames))

    def _outputs(self, names: Sequence[str]) -> tuple[np.ndarray, ...]:
        if unknown := [name for name in names if name not in self.heads]:
            raise FastdetError(f"forward: expected heads ({', '.join(self.heads)}), got {unknown}")
        if self._blob is None:
            raise FastdetError("forward: call setInput first")
        outputs = {}
        for name, rows in self.decode(self._blob).items():
            if name in names:
                to_scores(rows, *self.heads[name])
                outputs[name] = (rows if len(rows) > 1 else rows[0]).contiguous().numpy(force=True)
        return tuple(outputs[name] for name in names)

    def decode(self, blob: np.ndarray) -> dict[str, Tensor]:
        started = time.perf_counter()
        if self._detector is None:
            device, backend, _ = place(self._device_and_precision[0], cuda_graphs=False)
            precision = choose_precision(self._device_and_precision[1], device.type)
            self._detector = Detector(self._model, device, precision, backend, False)
        spec, (height, width) = self._model.spec, blob.shape[-2:]
        backend = self._detector.backend
        assert isinstance(spec, ops.YoloSpec)

        def decode(heads: list[Tensor]) -> list[Tensor]:
            rows = ops.yolo_decode(heads, spec, (height, width), backend=backend)
            rows[..., 0:4:2] /= width
            rows[..., 1:4:2] /= height
            return list(rows.split([head[0].numel() // spec.fields for head in heads], 1))

        decoded = self._detector.on_heads(torch.from_numpy(blob), decode)
        self._ticks = round((time.perf_counter() - started) * cv2.getTickFrequency())
        return dict(zip(self.heads, decoded, strict=True))


def as_array(image: np.ndarray | cv2.UMat) -> np.ndarray:
    return image.get() if isinstance(image, cv2.UMat) else image


def to_scores(rows: Tensor, floor: float, iou: float) -> None:
    """In place: multiply class probabilities by objectness, and zero those that do not pass.

    A score passes if it is above `floor` and, where `iou` is above 0, survives NMS.
    """
    scores = torch.threshold_(rows[..., 5:].mul_(rows[..., 4:5]), floor, 0)
    if iou > 0:
        images, found = every_survivor(rows[..., :4], scores, conf=max(floor, 0), iou=iou)
        scores.zero_()[images, found.rows, found.class_ids] = found.scores
