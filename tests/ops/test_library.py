"""The ops under `torch.compile`, `torch.export` and tracing."""

import io
from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from fastdet import FastdetError, ops
from fastdet.ops import library, tracing
from tests.ops.inputs import anchor_free_model, clustered_boxes, seeded, ssd_model, yolo_model

RULES = ops.NmsSettings(max_det=9, conf=0.3, clip=(300, 200), diou_exponent=0.6, top_k_per_class=4)
NAMES = ["padded_nms", "yolo_decode", "yolo_detect", "ssd_decode", "ssd_detect", "preprocess"]
OPTIONS = {
    "padded_nms of a grid": {"input_size": (32, 32), "strides": (8, 16)},
    "anchor_free_detect": {},
    "anchor_free_detect with objectness": {},
    "preprocess in a style": {
        "letterbox": True,
        "style": ops.InputStyle("corner", 114, 255, bgr=True, planar=True),
    },
}
NAMES += OPTIONS


def call_of(name, backend, device, batch=2):
    def moved(tensors):
        return [tensor.to(device) for tensor in tensors]

    heads, spec, size = yolo_model(batch=batch)
    locations, logits, priors = ssd_model(batch=batch)
    ssd = moved(locations), moved(logits), replace(priors, priors=priors.priors.to(device))
    boxes = clustered_boxes(batch * 20, seed=0).view(batch, 20, 4) / (200 if "grid" in name else 1)
    scores = torch.rand(batch, 20, 3, generator=seeded(0)).requires_grad_()
    y, u, v, rgb = (
        torch.randint(256, shape, generator=seeded(0), dtype=torch.uint8).to(device)
        for shape in ((6, 8), (3, 4), (3, 4), (5, 7, 3))
    )
    images = [ops.YuvImage(y, u, v, "bt709", True, ops.Orientation(True, False, True), 0.5), rgb]
    arguments = {
        "padded_nms": (*moved([boxes, scores]), RULES),
        "yolo_decode": (moved(heads), spec, size),
        "yolo_detect": (moved(heads), spec, size, RULES),
        "ssd_decode": ssd,
        "ssd_detect": (*ssd, RULES),
        "preprocess": (images, (8, 12)),
    }
    arguments["padded_nms of a grid"] = *arguments["padded_nms"][:2], replace(RULES, centred=True)
    arguments["preprocess in a style"] = arguments["preprocess"]
    if name.startswith("anchor_free"):
        model = anchor_free_model("yolox" if "objectness" in name else "yolov8", batch=batch)
        heads = [model[kind] and moved(model[kind]) for kind in ("boxes", "logits", "objectness")]

        def detect(boxes, logits, objectness, *more):
            return ops.anchor_free_detect(
                boxes, logits, *more, objectness=objectness, backend=backend
            )

        return detect, (*heads, model["spec"], size, RULES)
    op, options = getattr(ops, name.split()[0]), OPTIONS.get(name, {})
    return (lambda *given: op(*given, backend=backend, **options)), arguments[name]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ours = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "fastdet":
            self.ours.append((function, args))
        return function(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", NAMES)
def test_a_full_graph_gives_the_eager_result(backend, device, name):
    torch.compiler.reset()
    for batch in (2, 3):  # The second makes the batch size dynamic.
        call, arguments = call_of(name, backend, device, batch)
        compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(*arguments), call(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(backend, device, name, monkeypatch):
    call, arguments = call_of(name, backend, device)
    with monkeypatch.context() as patch, Calls() as calls:
        patch.setattr(tracing, "is_traced", lambda: True)
        call(*arguments)
    [(op, given)] = calls.ours
    assert set(torch.library.opcheck(op, given).values()) == {"SUCCESS"}


def test_every_setting_passes_through_the_schema():
    changed = ops.NmsSettings(
        max_det=9, conf=0, iou=0, multi_label=False, agnostic=True, diou_exponent=0.6, clip=(3, 2),
        top_k_per_class=4, plus_one=True, suppress_equal=True, rank_by_objectness=True,
        centred=True, max_candidates=5,
    )  # fmt: skip
    for settings in changed, ops.NmsSettings(max_det=1):
        assert library._settings(library._flat(settings)) == settings


@pytest.mark.parametrize("threshold", [float, torch.tensor])
def test_nms_compiles_into_one_graph(threshold):
    def best_boxes(boxes, scores, class_ids, iou):
        kept = ops.batched_nms(boxes, scores, class_ids, iou)[:20]
        return boxes[kept][ops.nms(boxes[kept], scores[kept], iou)]

    compiled = torch.compile(best_boxes, backend="aot_eager", fullgraph=True, dynamic=True)
    for count, iou in (30, 0.5), (50, 0.25):
        given = *scene(count), threshold(iou)
        assert torch.equal(compiled(*given), best_boxes(*given))


def test_inductor_with_settings_made_inside_the_graph():
    heads, spec, size = yolo_model()
    spec = replace(spec)  # With nothing cached on it.

    def best_scores(heads, conf):
        settings = ops.NmsSettings(max_det=5, conf=conf)
        return ops.yolo_detect([head * 2 for head in heads], spec, size, settings).scores + 1

    compiled = torch.compile(best_scores, fullgraph=True)
    for conf in (0.3, 0.99):
        torch.testing.assert_close(compiled(heads, conf), best_scores(heads, conf))


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def module_of(name, batch=2):
    """An op as a module, and the tensors among its arguments."""
    call, arguments = call_of(name, "auto", "cpu", batch)
    leaves, structure = tree_flatten(arguments)

    def with_tensors(*tensors):
        given = iter(tensors)
        filled = [next(given) if isinstance(x, torch.Tensor) else x for x in leaves]
        return call(*tree_unflatten(filled, structure))

    return Calling(with_tensors), tuple(x.detach() for x in leaves if isinstance(x, torch.Tensor))


def reloaded(program, tools):
    tools.save(program, file := io.BytesIO())
    file.seek(0)
    return tools.load(file)


@pytest.mark.parametrize("name", NAMES)
def test_an_export_is_right_for_new_inputs(name):
    (module, example), (_, new) = module_of(name), module_of(name, batch=3)
    batch = {} if "preprocess" in name else {0: torch.export.Dim("batch", min=2, max=64)}
    program = torch.export.export(module, example, dynamic_shapes=((batch,) * len(example),))
    new = [x.flip(0) for x in new]
    found = reloaded(program, torch.export).module()(*new)
    torch.testing.assert_close(tuple(found), tuple(module(*new)), rtol=0, atol=0)


def scene(count):
    scores = torch.rand(count, generator=seeded(count))
    return clustered_boxes(count, seed=count), scores, (scores * 99).floor() % 2


RECORDERS = {
    "trace": lambda *x: reloaded(torch.jit.trace(*x), torch.jit),
    "make_fx": lambda module, example: make_fx(module)(*example),
    "export": lambda *x, strict=False: torch.export.export(
        *x, dynamic_shapes=(({0: torch.export.Dim("boxes")},) * 3,), strict=strict
    ).module(),
    "strict export": lambda *x: RECORDERS["export"](*x, strict=True),
    "onnx": lambda *x: torch.onnx.export(*x, io.BytesIO(), dynamo=False),
}
NMS = Calling(lambda *x: (ops.nms(*x[:2], 0.5), ops.batched_nms(*x, 0.5)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("recorder", ["trace", "make_fx", "export", "strict export"])
def test_recorded_nms_is_right_for_any_number_of_boxes(recorder):
    recorded = RECORDERS[recorder](NMS, scene(0 if recorder == "trace" else 30))
    for count in 0, 50:
        torch.testing.assert_close(recorded(*scene(count)), NMS(*scene(count)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("recorder", "name", "message"),
    [
        *(("trace", name, "Use torch.export") for name in NAMES),
        *(("onnx", name, "cannot be exported to ONNX") for name in ("nms", "yolo_detect")),
        *((recorder, "table", "cannot be traced or exported") for recorder in ("trace", "make_fx")),
    ],
)
def test_what_cannot_be_recorded_says_so(recorder, name, message):
    others = {
        "nms": (NMS, scene(30)),
        "table": (Calling(ops.non_max_suppression), (torch.ones(1, 9, 6),)),
    }
    with pytest.raises(FastdetError, match=message):
        RECORDERS[recorder](*others.get(name) or module_of(name))
