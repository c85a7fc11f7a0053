import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from fastdet import FastdetError
from fastdet.models.darknet import darknet_graph, read_architecture, read_weights
from tests.models.builders import HEADER, SMALL, write_model


@pytest.fixture
def payload(tmp_path):
    return write_model(tmp_path).with_suffix(".weights").read_bytes()[len(HEADER) :]


@pytest.fixture
def read(tmp_path):
    def read(content, cfg=SMALL):
        (tmp_path / "a.cfg").write_text(cfg)
        (tmp_path / "b.weights").write_bytes(content)
        return read_weights(tmp_path / "b.weights", read_architecture(tmp_path / "a.cfg"))

    return read


def test_folded_batch_norm_equals_the_separate_steps(tmp_path, payload, read):
    values = torch.from_numpy(np.frombuffer(payload, "<f4").copy())
    beta, scale, mean, variance, kernel, bias, last = values.split([8, 8, 8, 8, 216, 14, 112])
    batch = torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))
    x = functional.conv2d(batch, kernel.view(8, 3, 3, 3), stride=2, padding=1)
    x = functional.leaky_relu(functional.batch_norm(x, mean, variance, scale, beta, eps=1e-5), 0.1)
    x = functional.max_pool2d(functional.pad(x, (3, 4, 3, 4), value=-torch.inf), 8)
    network = darknet_graph(read_architecture(tmp_path / "model.cfg"), read(HEADER + payload))
    torch.testing.assert_close(network(batch), [functional.conv2d(x, last.view(14, 8, 1, 1), bias)])


@pytest.mark.parametrize("header", [[0, 1, 0, 77], [0, 1, 0, 77, 0]], ids=["short", "long"])
def test_the_size_settles_an_old_version_header(payload, read, header):
    old = np.array(header, "<i4").tobytes()
    torch.testing.assert_close(read(old + payload), read(HEADER + payload), rtol=0, atol=0)


def test_a_flipped_kernel_is_transposed(payload, read):
    flipped = read(HEADER + payload, SMALL.replace("filters=14", "filters=14\nflipped=1"))[2][0]
    assert torch.equal(flipped.view(14, 8), read(HEADER + payload)[2][0].view(8, 14).T)


@pytest.mark.parametrize(
    ("length", "problem"),
    [
        (7, "ends in the header"),
        (758, r"ends in layer 0 \(line 6 "),
        (1012, r"ends in layer 2 \(line 18 "),
        (1512, "ends in layer 2"),
        (1520, "4 bytes are left over"),
    ],
)
def test_a_wrong_size_names_both_files_and_the_place(payload, read, length, problem):
    message = f"b.weights: expected 1,516 bytes for .*a.cfg, got {length:,}.*{problem}"
    with pytest.raises(FastdetError, match=message):
        read((HEADER + payload + bytes(9))[:length])


@pytest.mark.parametrize("classes", [1, 80])
def test_weights_for_another_class_count_are_refused(payload, read, classes):
    cfg = SMALL.replace("classes=2", f"classes={classes}").replace("=14", f"={10 + 2 * classes}")
    with pytest.raises(FastdetError, match=r"got 1,516.*another number of classes"):
        read(HEADER + payload, cfg)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"<html><body>Sign in</body></html>", "web page"),
    ],
)
def test_a_failed_download_is_named_for_what_it_is(read, content, message):
    with pytest.raises(FastdetError, match=f"b.weights: .*{message}"):
        read(content)


WIDE = SMALL.replace("filters=8", "filters=40")
# The floats of its two layers: vectors, then the kernel.
FIRST_KERNEL, SECOND_LAYER, LAST_KERNEL, END = 160, 1240, 1254, 1814


def wide_floats(seed=0):
    return np.random.default_rng(seed).uniform(0.1, 1, END).astype("<f4")


@pytest.mark.parametrize(
    ("start", "end", "layer"),
    [
        (0, END, 0),
        (100, END, 0),
        (FIRST_KERNEL + 27 * 5, END, 0),
        (710, END, 0),
        (SECOND_LAYER, END, 2),
        (LAST_KERNEL + 100, END, 2),
        (END - 16, END, 2),
        (710, LAST_KERNEL + 100, 0),
    ],
)
def test_zeros_where_a_download_stopped_are_refused_with_the_layer(read, start, end, layer):
    floats = wide_floats()
    floats[start:end] = 0
    with pytest.raises(
        FastdetError, match=f"b.weights: the weights turn to zeros in layer {layer} "
    ):
        read(HEADER + floats.tobytes(), WIDE)


@settings(max_examples=150)
@given(
    seed=st.integers(0, 999),
    sparsity=st.sampled_from([0, 0, 0.5, 0.9, 0.99, 1]),
    filters=st.integers(0, 13),
    channels=st.integers(0, 39),
)
def test_pruned_weights_load(read, seed, sparsity, filters, channels):
    floats = wide_floats(seed)
    kernel = floats[LAST_KERNEL:].reshape(14, 40)
    kernel[kernel < 0.1 + 0.9 * sparsity] = 0
    kernel[14 - filters :] = floats[LAST_KERNEL - filters : LAST_KERNEL] = 0
    # With one filter left, lost channels cannot be told from a lost end.
    kernel[:, 40 - channels * (filters < 13) :] = 0
    floats[SECOND_LAYER - 27 * channels : SECOND_LAYER] = 0
    assert np.array_equal(read(HEADER + floats.tobytes(), WIDE)[2][0].view(14, 40), kernel)


def test_nan_weights_are_refused(payload, read):
    with pytest.raises(FastdetError, match=r"layer 2 .* has NaN"):
        read(HEADER + payload[:-4] + np.float32("nan").tobytes())
