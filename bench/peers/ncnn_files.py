"""One of fastdet's graphs in ncnn's two files: a line for each layer, and the weights."""

from collections import Counter

import torch

from fastdet.graph import nodes
from fastdet.graph.program import IMAGE

_FUSED = {"linear": "", "relu": "9=1", "logistic": "9=4", "mish": "9=5"}
_FUSED["leaky"] = "9=2 -23310=1,0.1"
_FP32_TAG = torch.zeros(1)


def write(graph, path):
    """Its input is called "image", and its outputs "head0" and on. The weights go in a .bin."""
    taken, lines, weights = Counter(), [], []

    def add(kind, inputs, settings="", values=(), outputs=None):
        outputs = outputs or [f"blob{len(lines)}"]
        names = " ".join([*inputs, *outputs])
        lines.append(f"{kind} layer{len(lines)} {len(inputs)} {len(outputs)} {names} {settings}")
        weights.extend(x.flatten().numpy().tobytes() for x in values)
        return outputs[0]

    def share(index, blob):
        """In ncnn, a blob has one reader."""
        copies = [f"{blob}_{n}" for n in range(len(graph.readers[index]))]
        blobs[index] = copies if len(copies) > 1 else [blob]
        if len(copies) > 1:
            add("Split", [blob], outputs=copies)

    def read(index):
        taken[index] += 1
        return blobs[index][taken[index] - 1]

    blobs = {}
    share(IMAGE, add("Input", [], outputs=["image"]))
    for index, (node, sources) in graph.steps.items():
        share(index, _layer(add, node, [read(x) for x in sources], graph.channels[index]))
    for number, head in enumerate(graph.heads):
        add("Noop", [read(head)], outputs=[f"head{number}"])
    header = ["7767517", f"{len(lines)} {sum(int(line.split()[3]) for line in lines)}"]
    path.with_suffix(".bin").write_bytes(b"".join(weights))
    path.write_text("\n".join([*header, *lines, ""]))


def _layer(add, node, inputs, width):
    match node:
        case nodes.Convolution(kernel, bias, (size, stride, padding, dilation), groups, activation):
            settings = (
                f"0={width} 1={size} 2={dilation} 3={stride[0]} 4={padding[0]} 5=1 "
                f"6={kernel.numel()} {_FUSED[activation]}"
            )
            kind = "ConvolutionDepthWise" if groups > 1 else "Convolution"
            settings += f" 7={groups}" * (groups > 1)
            blob = add(kind, inputs[:1], settings, [_FP32_TAG, kernel, bias])
            return add("BinaryOp", [blob, inputs[1]], "0=0") if inputs[1:] else blob
        case nodes.Add("linear"):
            return add("BinaryOp", inputs, "0=0")
        case nodes.Pool((size, stride, (top, left, bottom, right), _), False):
            sides = f"3={left} 13={top} 14={right} 15={bottom} 5=1"
            return add("Pooling", inputs, f"0=0 1={size} 2={stride[0]} {sides}")
        case nodes.Join():
            return add("Concat", inputs, "0=0")
        case nodes.Slice(start, stop):
            return add("Crop", inputs, f"-23309=1,{start} -23310=1,{stop} -23311=1,0")
        case nodes.Upsample(times, 1):
            return add("Interp", inputs, f"0=1 1={times}.0 2={times}.0")
        case nodes.Rescale(scale, offsets):
            factors = torch.full((width,), float(scale))
            return add("Scale", inputs, f"0={width} 1=1", [factors, offsets])
        case nodes.Normalise(scales, epsilon):
            return add("Normalize", inputs, f"0=0 1=0 2={epsilon:e} 3={width} 4=1 9=1", [scales])
    raise NotImplementedError(f"ncnn has no layer here for {node}")
