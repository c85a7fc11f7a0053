"""Other CPU runtimes on the same network, with as many threads as PyTorch has.

For a batch, a network alone gives a call that returns the first image's outputs, or None where
its runtime is not installed. In a batch of several, each thread takes images of its own, which
is these runtimes' fastest way.
"""

import warnings
from functools import partial
from importlib.util import find_spec

import cv2
import torch

from bench.peers import ncnn_files
from bench.scratch import made_once
from fastdet.models.export import GraphModule
from fastdet_kernels.cpu.threads import in_parallel

ON_ONNX = "ONNX Runtime fp32", "OpenVINO fp32", "OpenVINO default", "OpenVINO int8"


def opencv_model(cfg, size):
    """OpenCV's `DetectionModel`, or None in OpenCV 5, which reads no Darknet files."""
    if not hasattr(cv2.dnn, "readNetFromDarknet"):
        return None
    model = cv2.dnn.DetectionModel(str(cfg), str(cfg.with_suffix(".weights")))
    model.setInputParams(scale=1 / 255, size=size[::-1], swapRB=True)
    return model


def export(network, path):
    """One of fastdet's graphs as an ONNX file that returns the raw heads."""
    with warnings.catch_warnings(action="ignore"):  # The older exporter is ten times as fast.
        example = torch.zeros(1, *network.input)
        torch.onnx.export(GraphModule(network), (example,), path, dynamo=False, opset_version=17)


def _images(batch):
    return [image.contiguous().numpy() for image in batch.split(1)]


def _threads(batch):
    """How many images run at once, and the threads of each."""
    return (torch.get_num_threads(), 1) if len(batch) > 1 else (1, torch.get_num_threads())


def _onnx_runtime(path, batch):
    if not find_spec("onnxruntime"):
        return None
    import onnxruntime

    options, images = onnxruntime.SessionOptions(), _images(batch)
    at_once, options.intra_op_num_threads = _threads(batch)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda: in_parallel(lambda x: session.run(None, {name: x}), images, at_once)[0]


def _openvino_core():
    # With its telemetry package, importing OpenVINO reports to its makers.
    if not find_spec("openvino") or find_spec("openvino_telemetry"):
        return None
    import openvino

    return openvino.Core()


def with_precision(contender):
    """A contender's name in a table, where OpenVINO's default says what it is on this CPU."""
    if contender != "OpenVINO default" or not (core := _openvino_core()):
        return contender
    precision = core.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    return f"{contender} ({precision.replace('f32', 'fp32')})"


def _quantise(source, batch, path):
    """NNCF's int8. As its users do, this leaves out the decode, whose scores it would wipe out."""
    import nncf
    import openvino

    model, feeding = _openvino_core().read_model(source), set()
    for node in reversed(model.get_ordered_ops()):
        if node.get_type_name() == "Convolution" or node.get_name() in feeding:
            feeding |= {node.get_name(), *(x.get_node().get_name() for x in node.input_values())}
    decode = [x.get_friendly_name() for x in model.get_ops() if x.get_name() not in feeding]
    scope, samples = nncf.Scope(decode, validate=False), nncf.Dataset(_images(batch))
    mixed = nncf.QuantizationPreset.MIXED
    quantised = nncf.quantize(model, samples, preset=mixed, ignored_scope=scope)
    openvino.save_model(quantised, path, compress_to_fp16=False)


def on_onnx(contender, path, batch, samples, folder):
    """One of `ON_ONNX`. The `samples` calibrate an int8 model, which `folder` keeps."""
    runtime, _, precision = contender.rpartition(" ")
    if runtime != "OpenVINO":
        return _onnx_runtime(path, batch)
    if not (core := _openvino_core()) or (precision == "int8" and not find_spec("nncf")):
        return None
    if precision == "int8":
        path = made_once(folder, f"{path.stem}.xml", partial(_quantise, path, samples))
    streams, _ = _threads(batch)
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "NUM_STREAMS": str(streams)}
    settings |= {"INFERENCE_PRECISION_HINT": "f32"} if precision == "fp32" else {}
    compiled, images = core.compile_model(path, "CPU", settings), _images(batch)
    requests = [compiled.create_infer_request() for _ in images]

    def run():
        if len(images) == 1:
            return requests[0].infer(images[0], share_inputs=True, share_outputs=True).to_tuple()
        for request, image in zip(requests, images, strict=True):
            request.start_async(image, share_inputs=True)
        for request in requests:
            request.wait()
        return [x.data for x in requests[0].output_tensors]

    return run


def ncnn(network, batch, path):
    """It takes the graph itself, and writes its files at `path`."""
    if not find_spec("ncnn"):
        return None
    import ncnn

    files, net = made_once(path.parent, path.name, partial(ncnn_files.write, network)), ncnn.Net()
    (at_once, net.opt.num_threads), net.opt.use_vulkan_compute = _threads(batch), False
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{option}", False)
    assert net.load_param(str(files)) == net.load_model(str(files.with_suffix(".bin"))) == 0
    images = [ncnn.Mat(x[0]).clone() for x in _images(batch)]

    def heads_of(image):
        extractor = net.create_extractor()
        extractor.input("image", image)
        return [extractor.extract(f"head{n}")[1] for n in range(len(network.heads))]

    return lambda: [x.numpy()[None] for x in in_parallel(heads_of, images, at_once)[0]]
