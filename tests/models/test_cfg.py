import re
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet import FastdetError
from fastdet.models.darknet import read_architecture
from tests.models.builders import SMALL


@pytest.fixture
def read(tmp_path):
    def read(text):
        path = tmp_path / "model.cfg"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return read_architecture(path)

    return read


def meaning(architecture):
    layers = [(x.operation, x.sources) for x in architecture.layers]
    return architecture.input, layers, architecture.spec, architecture.diou_exponent


SAVED_AS = {
    "crlf": SMALL.replace("\n", "\r\n"),
    "cr": SMALL.replace("\n", "\r"),
    "bom": "\ufeff" + SMALL,
    "no final newline": SMALL.rstrip(),
    "upper case": SMALL.upper(),
    "spaces": SMALL.replace("=", " \t= ").replace("\n", " \n\n  "),
    "comments": "# größe\n; old\n" + SMALL.replace("\n", " # was 3, or 4\n"),
    "first duplicate wins": SMALL.replace("width=96", "batch=1\nbatch=2\nwidth=96\nwidth=32"),
    "empty value": SMALL.replace("stride=2", "stride=\nstride=2"),
    "aliases": SMALL.replace("[convolutional", "[conv").replace("[maxpool", "[max"),
    "fraction": SMALL.replace("size=3", "size=3.9"),
    "comma after anchors": SMALL.replace("37,58", "37,58,"),
    "training keys": SMALL.replace("pad=1", "pad=1\nstopbackward=1\nxnor=0") + "jitter=.3\n",
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_people_save_it_equals_the_clean_one(read, name):
    assert meaning(read(SAVED_AS[name])) == meaning(read(SMALL))


def test_head_constants(read):
    head = read(SMALL + "scale_x_y=1.05\nnew_coords=1").spec
    assert (head.kind, head.num_classes, head.heads[0].scale_x_y) == ("new_coords", 2, 1.05)
    assert head.heads[0].anchors == ((10, 14), (37, 58))
    assert read(SMALL.replace(",58", "")).spec.heads[0].anchors[1] == (37, 0.5)


@pytest.mark.parametrize(
    ("keys", "exponent"),
    [("", None), ("nms_kind=greedynms\nbeta_nms=2", 0.6), ("nms_kind=diounms\nbeta_nms=2", 2)],
)
def test_the_last_head_sets_the_nms(read, keys, exponent):
    head = SMALL[SMALL.index("[yolo]") :]
    text = f"{SMALL}nms_kind=diounms\nbeta_nms=9\n[route]\nlayers=-2\n{head}{keys}"
    assert read(text).diou_exponent == exponent


def test_an_unknown_key_warns_with_its_line(read):
    with pytest.warns(UserWarning, match=r"line 10, \[convolutional\] strid=1: unknown key"):
        read(SMALL.replace("pad=1", "strid=1\npad=1"))


@pytest.mark.parametrize(
    "section",
    [
        *(f"[convolutional]\n{key}=1" for key in ("antialiasing", "binary", "xnor", "coordconv")),
        *(f"[convolutional]\n{key}=1" for key in ("dontload", "dontloadscales", "sway")),
        "[convolutional]\nactivation=silu",
        "[convolutional]\nfilters=many",
        "[convolutional]\nfilters=1e999",
        "[convolutional]\nstride=0",
        "[convolutional]\ngroups=3",
        "[convolutional]\nshare_index=0",
        "[convolutional]\nsize=3\ndilation=2",
        "[maxpool]\nmaxpool_depth=1",
        "[maxpool]\npadding=1",
        "[upsample]\nstride=-2",
        "[shortcut]\nfrom=-1\nweights_type=per_channel",
        "[shortcut]\nfrom=-1\nalpha=.5",
        "[sam]\nfrom=-1\nactivation=mish",
        "[reorg]\nreverse=1",
        "[route]\nlayers=-1,",
        "[route]\nlayers=-3",
        "[route]\nlayers=2",
        "[route]\nlayers=1\ngroup_id=1",
        "[yolo]\nmask=1",
        "[yolo]\nnms_kind=soft",
        "[region]\ncoords=5",
        "[region]\nclassfix=-1",
        "[batchnorm]",
        "[connected]",
    ],
    ids=repr,
)
def test_what_cannot_be_honoured_is_refused_at_its_line(read, section):
    before, last = SMALL[: SMALL.rindex("[convolutional]")], section.split("\n")[-1]
    line = (before + section).count("\n") + 1
    with pytest.raises(FastdetError, match=rf"model.cfg, line {line}, .*{re.escape(last)}: "):
        read(before + section)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SMALL.replace("classes=2", "classes=80"), "line 22.*need filters=170.*gets 14x4x6"),
        (SMALL.replace("pad=1", "pad 1"), "line 10: expected .* got 'pad 1'"),
        (SMALL.replace("width=96\n", ""), r"line 1, \[net\] width: expected one number"),
        (SMALL.replace("=96", "=2000000000"), "at most 2,147,483,648 values"),
        (SMALL[SMALL.index("[conv") :], r"line 1.*expected \[net\]"),
        (SMALL[: SMALL.index("[yolo")], r"expected a \[yolo\]"),
        (SMALL + "[route]\nlayers=-1", "line 27.*a head's output"),
        (SMALL + "[route]\nlayers=0,1", "one height and width. It gets 8x32x48 and 8x4x6"),
        (SMALL + "[route]\nlayers=2\n[yolo]\nclasses=9", "classes=9: expected 2"),
        (SMALL + "[route]\nlayers=2\n[region]\nclasses=2\nnum=2", "expected a yolo head"),
        ("classes= 80\nnames = coco.names", r"line 1: expected \[net\]"),
        ("# nothing\n", "no sections"),
        ("", "is empty"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("\n\n<!DOCTYPE html>\n", "web page"),
        (SMALL.encode("utf-16"), "line 1: expected UTF-8"),
        (SMALL + "#" * 2**22, "at most 4 MiB"),
    ],
    ids=range(17),
)
def test_a_broken_file_is_explained(read, text, message):
    with pytest.raises(FastdetError, match=message):
        read(text)


@settings(max_examples=300)
@given(
    edits=st.lists(
        st.tuples(
            st.integers(0, SMALL.count("\n")),
            st.sampled_from([*SMALL.split("\n"), "[route]", "[shortcut]", "[reorg]", "[sam]"])
            | st.builds(
                "{}={}".format,
                st.sampled_from(re.findall(r"(\w+)=", SMALL + "layers= from= groups= padding=")),
                st.integers(-4, 4) | st.floats() | st.text("0123456789,.-e", max_size=5),
            ),
        ),
        max_size=5,
    )
)
def test_any_edit_gives_a_network_or_a_message(read, edits):
    lines = SMALL.split("\n")
    for position, line in edits:
        lines.insert(position, line)
    try:
        with warnings.catch_warnings(action="ignore"):
            outcome = str(read("\n".join(lines)).path)
    except FastdetError as error:
        outcome = str(error)
    assert "model.cfg" in outcome
