"""A square finder in each layout, as a module and as ONNX, whose answers are known by hand."""

import warnings

import onnx
import torch
from torch import nn
from torch.nn import functional

from tests.models.builders import squares

SIZE, NAMES = (64, 96), ["red", "blue"]
LAYOUTS = ["yolov8", "yolov5", "end2end", "yolox"]
# Twice the input's size, and a half of it that each family places in its own way.
IMAGES = [
    squares(128, 192, red=[(32, 64)], side=32),
    squares(32, 96, blue=[(48, 16)]),
    squares(),
    squares(red=[(0, 0)], blue=[(80, 48)]),
]
RIGHT = [
    [("red", [32, 64, 64, 96])],
    [("blue", [48, 16, 64, 32])],
    [],
    [("red", [0, 0, 16, 16]), ("blue", [80, 48, 96, 64])],
]


def described(results):
    return [list(zip(x.labels, x.boxes.round().tolist(), strict=True)) for x in results]


class Then(nn.Module):
    def __init__(self, module, finish):
        super().__init__()
        self.module, self.finish = module, finish

    def forward(self, images):
        return self.finish(self.module(images), images)


class SquareFinder(nn.Module):
    """A cell of stride 16 scores by its colour, and its box is the cell. Others score 0."""

    def __init__(self, layout, extra=(), decodes=False):
        super().__init__()
        self.layout, self.decodes = layout, decodes
        self.colours = nn.Conv2d(3, 2, 1, bias=False)
        weight = torch.tensor([[0.9, 0, -0.9], [-0.8, 0, 0.8]])
        weight = weight.flip(1) / 255 if layout == "yolox" else weight
        self.colours.weight.data = weight[..., None, None]
        self.norm = nn.BatchNorm2d(2)  # It changes nothing, unless it is left in training mode.
        self.register_buffer("extra", torch.tensor(extra, dtype=torch.float32))

    def forward(self, images):
        colours, levels = self.norm(self.colours(images)), []
        for stride in 8, 16, 32:
            scores = functional.avg_pool2d(colours, stride).relu().permute(0, 2, 3, 1)
            scores = scores * float(stride == 16)
            one = torch.ones_like(scores[..., :1])
            x, y = (one.cumsum(2) - 0.5) * stride, (one.cumsum(1) - 0.5) * stride
            box = [x, y, one * stride, one * stride]
            if self.layout == "yolox" and not self.decodes:
                box = [one / 2, one / 2, one * 0, one * 0]
            objectness = [one] if self.layout in ("yolox", "yolov5") else []
            levels.append(torch.cat([*box, *objectness, scores, one * self.extra], 3).flatten(1, 2))
        rows = torch.cat(levels * (3 if self.layout == "yolov5" else 1), 1)
        if self.layout == "end2end":
            rows = rows[:, 96:120]
            centres, half = rows[..., :2], rows[..., 2:4] / 2
            score, class_id = rows[..., 4:].max(2, keepdim=True)
            return torch.cat([centres - half, centres + half, score, class_id.to(rows.dtype)], 2)
        return rows.transpose(1, 2) if self.layout == "yolov8" else rows


def write_onnx(
    path, module, batch=1, dynamic=(), dtype=torch.float32, inputs=None, outputs=None, **metadata
):
    """`dynamic` lists the input's axes that take any length. `inputs` has examples by name."""
    inputs = inputs or {"images": torch.zeros(batch, 3, *SIZE, dtype=dtype)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval().to(dtype), (*inputs.values(),), path, dynamo=False,
            input_names=[*inputs], output_names=outputs,
            dynamic_axes={name: {x: f"axis{x}" for x in dynamic} for name in inputs},
        )  # fmt: skip
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, path)
    return path
