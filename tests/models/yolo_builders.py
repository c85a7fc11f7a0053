"""Tiny seeded detectors, made of the blocks and tails that today's YOLO models have."""

import warnings

import cv2
import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional

from fastdet import ops

SIZE, NAMES, STRIDES, BINS = (128, 192), ["ant", "bee", "cow"], (16, 32), 16


def scene(height, width):
    coarse = np.random.default_rng(height).integers(0, 256, (9, 9, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


# With `rect`, they get inputs of 96x192, 128x96, 128x192 and 128x192.
IMAGES = [scene(*size) for size in [(333, 701), (201, 150), (61, 97), SIZE]]


def unit(inputs, filters, size=1, stride=1, groups=1, activation=nn.SiLU):
    conv = nn.Conv2d(inputs, filters, size, stride, (size - 1) // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(filters), activation())


class Block(nn.Module):
    """`run` is given the input, and then the parts."""

    def __init__(self, run, *parts):
        super().__init__()
        self.run, self.parts = run, nn.ModuleList(parts)

    def forward(self, x):
        return self.run(x, *self.parts)


def space_to_depth(x):
    return torch.cat([x[..., y::2, across::2] for across in (0, 1) for y in (0, 1)], 1)


STEMS = {
    "3x3": lambda width: unit(3, width, 3, 2),
    "6x6": lambda width: unit(3, width, 6, 2),
    "focus": lambda width: nn.Sequential(Block(space_to_depth), unit(12, width, 3)),
    "unshuffle": lambda width: nn.Sequential(nn.PixelUnshuffle(2), unit(12, width, 3)),
}


def c2f(width):
    def run(x, enter, first, second, leave):
        kept, last = enter(x).chunk(2, 1)
        return leave(torch.cat([kept, last, last + second(first(last))], 1))

    inner = unit(width, width, 3), unit(width, width, 3)
    return Block(run, unit(width, 2 * width), *inner, unit(3 * width, width))


def attention(width, scale=8**-0.5):
    def run(x, enter, position, leave):
        batch, _, height, across = x.shape
        query, key, value = enter(x).view(batch, 2, -1, height * across).split([8, 8, width], 2)
        shares = (query.transpose(2, 3) @ key * scale).softmax(-1)
        mixed = (value @ shares.transpose(2, 3)).view(batch, -1, height, across)
        return x + leave(mixed + position(value.reshape(batch, -1, height, across)))

    wide, linear = 2 * width, {"activation": nn.Identity}
    position = unit(wide, wide, 3, groups=wide, **linear)
    return Block(run, unit(width, wide + 32, **linear), position, unit(wide, width, **linear))


def sppf(width):
    def run(x, leave):
        pooled = [x]
        for _ in range(3):
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        return leave(torch.cat(pooled, 1))

    return Block(run, unit(4 * width, width))


def sum_of_several(width):
    """As YOLOv9e joins its two backbones."""

    def run(x, coarse, fine):
        grown = functional.interpolate(coarse(x), size=x.shape[2:])
        return torch.stack([grown, *fine(x).split(width, 1), x]).sum(0)

    return Block(run, unit(width, width, 3, 2), unit(width, 2 * width))


def average_pools(width):
    """As YOLOv9 halves a grid, by way of one that is a cell short."""

    def run(x, strided, leave):
        x = functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
        x = functional.avg_pool2d(functional.avg_pool2d(x, 3, 1, 1), 2, 1)
        halved = torch.cat([strided(x), functional.max_pool2d(x, 3, 2, 1)], 1)
        return functional.interpolate(leave(halved), scale_factor=2)

    return Block(run, unit(width, width, 3, 2), unit(2 * width, width))


def batch_norm(width):
    """No convolution is next to it, so no exporter can fold it."""

    def run(x, side, norm, leave):
        return leave(functional.leaky_relu(norm(torch.cat([x, side(x)], 1)), 0.1))

    return Block(run, unit(width, width), nn.BatchNorm2d(2 * width), unit(2 * width, width))


def three_branches(width):
    """YOLOv7's RepConv, before its branches are merged."""
    branches = (unit(width, width, size, activation=nn.Identity) for size in (3, 1))

    def run(x, wide, narrow, norm):
        return functional.silu(wide(x) + narrow(x) + norm(x))

    return Block(run, *branches, nn.BatchNorm2d(width))


BLOCKS = {
    x.__name__: x
    for x in (c2f, attention, sppf, sum_of_several, average_pools, batch_norm, three_branches)
}


def cells_of(x):
    """[2, H, W]: each cell's column and row."""
    rows, columns = (torch.arange(length).to(x) for length in x.shape[2:])
    return torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1])


class Yolov8Tail(nn.Module):
    widths, middle = (4 * BINS, len(NAMES)), 0.5

    def __init__(self, width):
        super().__init__()
        self.heads = nn.ModuleList(
            nn.ModuleList(nn.Conv2d(width, x, 1) for x in self.widths) for _ in STRIDES
        )

    def levels(self, features):
        """Each level's stride, and its heads as one tensor."""
        for stride, x, heads in zip(STRIDES, features, self.heads, strict=True):
            yield stride, torch.cat([head(x) for head in heads], 1)

    def scores(self, logits):
        return logits.sigmoid()

    def corners_and_scores(self, features):
        tables = []
        for stride, x in self.levels(features):
            sides, logits = x.flatten(2).split(self.widths, 1)
            if self.widths[0] > 4:
                shares = sides.view(x.shape[0], 4, BINS, -1).transpose(1, 2).softmax(1)
                steps = torch.arange(BINS).to(x).view(1, BINS, 1, 1)
                sides = functional.conv2d(shares, steps)[:, 0]
            centres = cells_of(x).flatten(1) + self.middle
            corners = torch.cat([centres - sides[:, :2], centres + sides[:, 2:]], 1)
            tables.append(torch.cat([corners * stride, self.scores(logits)], 1))
        return torch.cat(tables, 2).split([2, 2, len(NAMES)], 1)

    def forward(self, features):
        first, second, scores = self.corners_and_scores(features)
        return torch.cat([(first + second) / 2, second - first, scores], 1)


class EndToEndTail(Yolov8Tail):
    widths, kept = (4, len(NAMES)), 100

    def __init__(self, width):
        super().__init__(width)
        for box, _ in self.heads:
            box.bias.data += 2  # So that distances are positive, as trained ones are.

    def forward(self, features):
        first, second, scores = self.corners_and_scores(features)
        best, places = scores.transpose(1, 2).flatten(1).topk(self.kept)
        rows = (places // len(NAMES))[..., None].expand(-1, -1, 4)
        boxes = torch.cat([first, second], 1).transpose(1, 2).gather(1, rows)
        return torch.cat([boxes, best[..., None], (places % len(NAMES))[..., None].to(best)], 2)


class Yolov5Tail(Yolov8Tail):
    widths, power = (3 * (5 + len(NAMES)),), 2

    def forward(self, features):
        tables = []
        for stride, x in self.levels(features):
            cells = x.view(x.shape[0], 3, -1, *x.shape[2:]).permute(0, 1, 3, 4, 2).sigmoid()
            anchors = torch.tensor([[1.25, 1.5], [2, 3.75], [4, 3]]).to(x).view(3, 1, 1, 2)
            centres = cells[..., :2] * 2 - 0.5 + cells_of(x).permute(1, 2, 0)
            sizes = (cells[..., 2:4] * 2) ** self.power * anchors
            tables.append(self.rows(cells, centres * stride, sizes * stride).flatten(1, 3))
        return torch.cat(tables, 1)

    def rows(self, cells, centres, sizes):
        return torch.cat([centres, sizes, cells[..., 4:]], 4)


class Yolov7Tail(Yolov5Tail):
    """It learns an offset before each head and a factor after it, and writes boxes in place."""

    def __init__(self, width):
        super().__init__(width)
        self.offsets = nn.Parameter(0.2 * torch.randn(1, width, 1, 1))
        self.factors = nn.Parameter(1 + 0.2 * torch.randn(1, *self.widths, 1, 1))

    def levels(self, features):
        for stride, x in super().levels([self.offsets + x for x in features]):
            yield stride, self.factors * x

    def rows(self, cells, centres, sizes):
        cells = cells.clone()
        cells[..., :2], cells[..., 2:4] = centres, sizes
        return cells


class YoloxTail(Yolov8Tail):
    widths = 4, 1, len(NAMES)

    def forward(self, features):
        tables = [
            torch.cat([box(x), objectness(x).sigmoid(), logits(x).sigmoid()], 1).flatten(2)
            for x, (box, objectness, logits) in zip(features, self.heads, strict=True)
        ]
        return torch.cat(tables, 2).transpose(1, 2)


TAILS = {"yolov8": Yolov8Tail, "end2end": EndToEndTail, "yolov5": Yolov5Tail, "yolox": YoloxTail}


class TinyYolo(nn.Module):
    def __init__(self, blocks, tail, stem, width):
        super().__init__()
        halving = (unit(width, width, 3, 2) for _ in range(3))
        self.fine = nn.Sequential(stem(width), *halving, *(block(width) for block in blocks))
        self.coarse, self.merge = unit(width, width, 3, 2), unit(2 * width, width)
        self.tail, self.names = tail(width), dict(enumerate(NAMES))

    def forward(self, images):
        coarse = self.coarse(fine := self.fine(images))
        joined = torch.cat([functional.interpolate(coarse, scale_factor=2), fine], 1)
        return self.tail([self.merge(joined), coarse])


def tiny_yolo(*blocks, tail=Yolov8Tail, stem="3x3", width=16):
    """Its batch norms have seen the pictures, without which the signal would die away."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        module = TinyYolo(blocks, tail, STEMS[stem], width)
        for part in module.modules():
            if isinstance(part, nn.BatchNorm2d):
                part.momentum = 1.0
                part.weight.uniform_(0.5, 1.5)
                part.bias.normal_(0, 0.3)
        style = ops.InputStyle("centre", 114, white=255 if issubclass(tail, YoloxTail) else 1)
        module(ops.preprocess([*map(torch.from_numpy, IMAGES)], SIZE, letterbox=True, style=style))
    return module.eval()


def export(module, path, dynamic=False, batch=1, **options):
    """The file has its names and size as Ultralytics stores them."""
    axes = {"images": {0: "batch", 2: "height", 3: "width"}} if dynamic else None
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, (torch.zeros(batch, 3, *SIZE),), path,
            input_names=["images"], dynamic_axes=axes, **{"dynamo": False, **options},
        )  # fmt: skip
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"names": str(module.names), "imgsz": str(list(SIZE))})
    onnx.save(model, path)
    return path


def assert_same(found, expected, conf, pixels=0.02, score=1e-4, class_ties=0.0):
    """Each image's detections have a twin on the other side, unless they only just pass `conf`.

    `class_ties` is the share of twins whose best class may differ, as rounding decides a near tie.
    """
    assert sum(map(len, expected))
    for pair in zip(found, expected, strict=True):
        ours, theirs = (np.column_stack([x.boxes, x.scores, x.class_ids]) for x in pair)
        are_twins = (abs(ours[:, None, :5] - theirs[:, :5]) <= [pixels] * 4 + [score]).all(2)
        keep_class = (are_twins & (ours[:, None, 5] == theirs[:, 5])).any(1)
        assert are_twins.any(1).sum() - keep_class.sum() <= class_ties * len(ours)
        assert ours[~are_twins.any(1) & (ours[:, 4] > conf + score)].tolist() == []
        assert theirs[~are_twins.any(0) & (theirs[:, 4] > conf + score)].tolist() == []
