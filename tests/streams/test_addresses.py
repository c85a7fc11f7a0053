import traceback
from pathlib import Path

import pytest

import fastdet
from fastdet import addresses
from fastdet.addresses import PASSWORD_VARIABLE, is_address, parse_address, without_secrets
from tests.cli.commands import run
from tests.report.results import fastdet as command
from tests.streams.cameras import own_camera_key  # noqa: F401


@pytest.mark.parametrize(
    ("text", "label", "url"),
    [
        ("RTSP://u:p@s/s#1@host:554/a", "rtsp://host:554/a", "rtsp://u:p%40s%2Fs%231@host:554/a"),
        ("rtsp://u:p%40ss@host", "rtsp://host", "rtsp://u:p%40ss@host"),
        ("rtsp://me@home@host/a", "rtsp://host/a", "rtsp://me%40home:from%20env@host/a"),
        ("http://h:80/v?user=u&pwd=x&n=1", "http://h:80/v?***&n=1", None),
        ("http://u:p@h:80/v?password=a@b&channel=3", "http://h:80/v?***&channel=3", None),
        ("rtsp://h/user=u_password=x_channel=1", "rtsp://h/***_channel=1", None),
        ("rtsp://[::1]/Streaming/Channels/1601", None, None),
        ("rtsp://h/cam/realmonitor?channel=1&subtype=0", None, None),
        ("rtsp://h/h264Preview_01_main", None, None),
        ("rtsp://h/front-door", None, None),
        ("http://h/axis-cgi/mjpg/video.cgi?resolution=640x480&camera=2", None, None),
        ("/dev/video0", None, None),
    ],
)
def test_a_name_has_the_safe_parts_of_an_address(monkeypatch, text, label, url):
    monkeypatch.setenv(PASSWORD_VARIABLE, "from env")
    address = parse_address(text)
    assert is_address(text)
    assert (address.label, address.url) == (label or text, url or text)
    assert address.url == address.label or address.url not in repr(address)


@pytest.mark.parametrize(
    "path", ["/v?u=me&p={}", "/v?pwd=ab&{}", "/v?p=a@{}", "/{}", "/me/{}/stream1", "/v?{}&n=1"]
)
def test_unknown_parts_tell_cameras_apart_but_cannot_be_guessed_from_a_name(path, monkeypatch):
    def label(secret="4711"):
        addresses._private_key.cache_clear()
        return parse_address("rtsp://h" + path.format(secret)).label

    mine = label()
    assert mine == label() == without_secrets(mine) != label("4712")
    assert "4711" not in mine.replace(mine.partition("~")[2][:8], "")
    monkeypatch.setattr(addresses.os, "environ", {"XDG_STATE_HOME": "/dev/null"})
    assert label() != mine  # Whoever lacks the key gets another name, even for the right guess.


@pytest.mark.parametrize(
    "text",
    [
        "rtsps://me:hush@127.0.0.1/a",
        "rtsps://me:my hush@127.0.0.1/a.mp4",
        "'rtsp://me:hush@127.0.0.1/a'",
        '"http://127.0.0.1/v?u=me&p=hush"',
        "rtsp:/me:hush@127.0.0.1/a",
        "rtsp//me:hush@127.0.0.1/a",
        "rtsp://me:hush",
        "me:hush/x@127.0.0.1:554/a",
        "127.0.0.1/v?u=me&p=hush",
        "127.0.0.1:554/user=me_password=hush_channel=1.mp4",
    ],
)
def test_no_error_shows_the_password_of_an_address_in_the_wrong_place(workplace, text):
    detector = fastdet.load("squares.cfg")
    for call in (
        lambda: detector(text),
        lambda: detector([Path(text).absolute()]) if "://" in text else detector(Path(text)),
        lambda: next(detector.video(text)),
        lambda: next(detector.video(Path(text))),
        lambda: fastdet.read(text),
    ):
        with pytest.raises(fastdet.FastdetError) as caught:
            call()
        assert "hush" not in "".join(
            [repr(caught.value), *traceback.format_exception(caught.value)]
        )
    quoted = "'" + text.replace("'", "'\\''") + "'"
    for words in f"report {quoted}", f"report . {quoted}", f"report . --sources {quoted}":
        assert "hush" not in command(words, status=2).output
    status = 2 if is_address(text) else 1
    assert "hush" not in run(f"{quoted} --out out", status).output
    assert not list(Path().rglob("*hush*"))


def test_other_messages_and_the_names_of_files_stay_as_they_are(workplace):
    Path("12:30@gate.jpg").touch()
    for text in (
        "12:30@gate.jpg: empty",
        "https://example.com/releases/v1/yolo.weights: not found",
        r"C:\Users\me@home\a.jpg: Write USER:PASSWORD@ before the host, or set FASTDET_DEBUG=1",
    ):
        assert str(fastdet.FastdetError(text)) == text
