import gc
import sys

import pytest

import fastdet
from tests.models.builders import write_square_finder


@pytest.fixture
def load(tmp_path):
    def load(precision="fp32", **model):
        return fastdet.load(write_square_finder(tmp_path, **model), precision=precision)

    return load


@pytest.fixture(autouse=True)
def no_hazards():
    """The pretend GPU notes memory that is freed while another stream may still use it."""
    yield
    if pretend := sys.modules.get("pretend_cuda"):
        gc.collect()
        hazards = dict(pretend.HAZARDS)
        pretend.HAZARDS.clear()
        assert hazards == {}
