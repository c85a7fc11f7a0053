"""A detector for an `nn.Module` whose owner may move it or load other weights at any time."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from fastdet.detector import Detector
from fastdet.inference.engine.devices import choose_precision
from fastdet.inference.placement import place
from fastdet.inference.verdicts import Route
from fastdet.models.model import Model


class DetectorCache:
    def __init__(self) -> None:
        self._state_and_detector: tuple[object, Detector] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return DetectorCache, ()

    def get(self, tensors: Iterable[Tensor], make_model: Callable[[], Model]) -> Detector:
        """The detector, on the tensors' device. It is rebuilt once any tensor has changed."""
        listed = list(tensors)
        state = [(x.data_ptr(), x.is_inference() or x._version) for x in listed]
        if self._state_and_detector is None or self._state_and_detector[0] != state:
            # The module's owner chose its device, and has no way to choose the rest.
            device, backend, graphs = place(listed[0].device, slowest=Route.PYTORCH)
            precision = choose_precision("auto", device.type)
            detector = Detector(make_model(), device, precision, backend, graphs)
            self._state_and_detector = state, detector
        return self._state_and_detector[1]

    def clear(self) -> None:
        self._state_and_detector = None
