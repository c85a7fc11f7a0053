from functools import partial

import pytest

from bench.checks import assert_agree, listed, unpadded
from bench.inputs import DEVICE, anchor_free_heads
from bench.ours import CONTENDERS, our_call
from bench.peers import anchor_free
from bench.peers.common import names
from fastdet import ops

SIZE = (640, 640)


@pytest.mark.parametrize("contender", [*CONTENDERS, *names("scores first", DEVICE)])
@pytest.mark.parametrize("conf", [0.25, 0.001])
@pytest.mark.parametrize("batch", [32, 1])
def test_anchor_free_detect(race, batch, conf, contender):
    model, rules = anchor_free_heads(batch), ops.NmsSettings(max_det=300, conf=conf, iou=0.7)
    ours = partial(ops.anchor_free_detect, *model, SIZE, rules)
    if contender in CONTENDERS:
        call = our_call(contender, ours)
    else:
        call = anchor_free.pipeline(contender, *model, SIZE, rules)
        assert_agree(unpadded(ours()), listed(call()))
    race("anchor_free_detect", f"batch {batch}, conf {conf}", contender, call)
