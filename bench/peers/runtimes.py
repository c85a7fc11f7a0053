"""Other CPU runtimes on the same network, with as many threads as PyTorch has.

Each takes a batch and gives a call that returns the first image's heads, or None where it is not
installed. With `streams`, each thread takes images of its own, one at a time.
"""

import warnings
from functools import lru_cache
from importlib.util import find_spec

import torch

from bench.peers import ncnn_files
from bench.scratch import made_once
from fastdet.models.export import GraphModule
from fastdet_kernels.cpu.threads import in_parallel


def _exported(network, size, path):
    def export(path):
        with warnings.catch_warnings(action="ignore"):  # The older exporter is ten times as fast.
            torch.onnx.export(
                GraphModule(network), (torch.zeros(1, 3, *size),), path, dynamo=False,
                opset_version=17, input_names=["image"], dynamic_axes={"image": {0: "batch"}},
            )  # fmt: skip

    return str(made_once(path.parent, f"{path.name}.onnx", export))


def openvino(network, batch, streams, path, precision="fp32"):
    # With its telemetry package, importing OpenVINO reports to its makers.
    if not (find_spec("openvino") and find_spec("onnx")) or find_spec("openvino_telemetry"):
        return None
    import openvino

    core, threads = openvino.Core(), torch.get_num_threads()
    model = core.read_model(_exported(network, batch.shape[2:], path))
    parts = [x.contiguous().numpy() for x in (batch.split(1) if streams else [batch])]
    model.reshape(list(parts[0].shape))
    settings = {
        "INFERENCE_PRECISION_HINT": {"fp32": "f32", "bf16": "bf16"}[precision],
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": str(threads if streams else 1),
    }
    compiled = core.compile_model(model, "CPU", settings)
    requests = [compiled.create_infer_request() for _ in parts]

    def run():
        if not streams:
            return requests[0].infer(parts[0], share_inputs=True, share_outputs=True).to_tuple()
        for request, part in zip(requests, parts, strict=True):
            request.start_async(part, share_inputs=True)
        for request in requests:
            request.wait()
        return [x.data for x in requests[0].output_tensors]

    return run


def ncnn(network, batch, streams, path):
    if not find_spec("ncnn"):
        return None
    import ncnn

    threads = torch.get_num_threads()
    files = made_once(path.parent, f"{path.name}.param", lambda x: ncnn_files.write(network, x))
    net = _ncnn_net(files, 1 if streams else threads)
    images = [ncnn.Mat(x).clone() for x in batch.contiguous().numpy()]

    def heads_of(image):
        extractor = net.create_extractor()
        extractor.input("image", image)
        return [extractor.extract(f"head{n}")[1] for n in range(len(network.heads))]

    return lambda: [x.numpy()[None] for x in in_parallel(heads_of, images, threads * streams)[0]]


@lru_cache(maxsize=2)
def _ncnn_net(files, threads):
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = threads, False
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{option}", False)
    assert net.load_param(str(files)) == net.load_model(str(files.with_suffix(".bin"))) == 0
    return net
