"""A camera's address, and a name for the camera from which no secret can be recovered.

A secret can be anywhere in an address, so a name keeps only the parts that are known to be safe.
"""

import hmac
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from urllib.parse import quote, unquote

from fastdet_kernels.errors import FastdetError

PASSWORD_VARIABLE = "FASTDET_CAMERA_PASSWORD"
TAG = "***~"
"""In a name, this stands for the unknown parts of the address. A digest of them follows it."""

_HIDDEN = "***"
_EXPECTED = "expected a camera's address that begins rtsp:// or http://"
_HOST = r"(?:[\w.-]+|\[[\w:.%]+\])(?::\d{1,5})?"
_HOST_AND_PATH = re.compile(rf"({_HOST})([/?].*)?", re.S)
_LOGIN_KEY = r"(?:pass\w*|pas|pwd?|psw|user(?:name)?|usr)="
_SECRET_KEY = rf"(?:{_LOGIN_KEY}|(?:token|key|secret|auth\w*|sig\w*)=)"
_IN_A_QUERY = re.compile(rf"/.*\?.*=|\?\w+=|{_SECRET_KEY}", re.I)

_ADDRESS = re.compile(r"([a-z][a-z0-9+.-]+)://(.*)", re.I | re.S)
_MISTYPED = re.compile(
    rf"""["'<]*(?:[a-z]{{2,}}://|(?:rtsps?|https?):?[/\\]+|rtsps?:).*"""
    rf"|[^/\\:]{{2,}}:.*@{_HOST}(?:/.*)?|{_HOST}/.*{_LOGIN_KEY}.*",
    re.I | re.S,
)
_LOCAL_CAMERA = re.compile(r"/dev/(video\d+|v4l/by-(id|path)/.+)")

# The words of makers' paths, and of the places that cameras are often named after.
_WORDS = (
    "action alley api asf asp av avc axis back barn bay bin cam camera capture cgi ch channel chn "
    "current dock door down drive east entrance entry ext faststream feed flv front garage garden "
    "gate get hall hd hevc high home house http ids image img in ip isapi jpeg jpg kitchen left "
    "live living loading lobby lot low main media mjpeg mjpg mkv monitor mp mpeg mpg my net none "
    "north nph office onvif out parking path picture play porch preview profile proxy real rear "
    "right road room rtsp sd sdp shop shot side smp snap south stairs store stream streaming "
    "street sub test track ts unicast up video view warehouse way web west yard"
).replace(" ", "|")
# Too few digits for a PIN, unless they have the form of a recorder's channel, such as 1601.
_NUMBER = r"(?:\d\d0[1-3]|\d{1,3})(?!\d)"
_WORD = rf"(?:(?:{_WORDS})s?|h\.?26[45])"
_SEGMENT = rf"(?:[a-z](?![a-z]))?(?:{_NUMBER})?(?:[_.-]?{_WORD}(?:[_.-]?{_NUMBER}){{0,2}}){{0,8}}"
_SAFE_START = re.compile(rf"(?:/{_SEGMENT}(?=[/?]|\Z))*", re.I | re.A)
_SETTING = re.compile(
    r"(?:action|cam|camera|ch|channel|chn|codec|fps|id[cs]?|monitor|n|profile|quality|resolution|"
    r"src|stream|subtype|track|trackid|videocodec)="
    rf"(?=\w)(?:\d{{3,4}}x\d{{3,4}}|{_SEGMENT})(?=[&;/?]|_[a-z]+=|\Z)",
    re.I | re.A,
)
_PIECE = re.compile(
    rf"([/?&;_]*)(?:({_SETTING.pattern})|((?:login)?{_LOGIN_KEY}[^/?&;_]*)|[^/?&;_]*)", re.I | re.A
)

_SCHEME_IN_TEXT = (
    r"\b(?:[a-z][a-z0-9+]+:(?://|/(?=[^\s/]*@))|(?:rtsps?|https?)(?::/|:\\+|//)|rtsps?:)"
)
_LOGIN_WITH_SPACES = r"[^\s/:@[]+:(?!\d{1,5}[/:?,;]|\s)[^\n@]{0,64}@(?=[\w[])"
_LACKS_A_SCHEME = (
    rf"(?:[^\s:/]{{2,}}:\S*|[^\s:]*:[^\s/\\]*)@[\w[]|\S*[/?&;_]{_SECRET_KEY}|[^\s/]*/[^\s?]*\?\w+="
)
_IN_TEXT = re.compile(
    rf"(?P<scheme>{_SCHEME_IN_TEXT})(?P<place>(?:{_LOGIN_WITH_SPACES})?\S*)"
    rf"|(?<![^\s'\"(])(?!['\"(]|\S*?{_SCHEME_IN_TEXT})(?={_LACKS_A_SCHEME})(?P<bare>\S+)",
    re.I,
)


@dataclass(frozen=True)
class Address:
    kind: str
    """The scheme, or v4l2 for a local camera."""
    label: str
    """The camera's name in messages and records."""
    url: str = field(repr=False)


def is_address(source: object) -> bool:
    """Only text counts, so a path that was found in a folder or a list never opens the network."""
    if not isinstance(source, str):
        return False
    if _ADDRESS.fullmatch(text := source.strip()) or _LOCAL_CAMERA.fullmatch(source):
        return True
    # A mistyped address counts too, so that it is refused before its password gets into a path.
    return bool(_MISTYPED.fullmatch(text)) and not os.path.lexists(source.partition("/")[0])


def parse_address(text: str) -> Address:
    if _LOCAL_CAMERA.fullmatch(text):
        return Address("v4l2", text, text)
    parts = _ADDRESS.fullmatch(text.strip())
    login, host, path = _split(parts[2]) if parts else (None, None, "")
    if not parts or not host or (scheme := parts[1].lower()) not in ("rtsp", "http"):
        shown = (
            f"{parts[1]}://{host}{_sifted(path)[0]}" if parts and host else without_secrets(text)
        )
        raise FastdetError(f"{shown if host or shown != text else _HIDDEN}: {_EXPECTED}")
    safe, unknown = _sifted(path)
    if unknown:
        digest = hmac.digest(_private_key(), os.fsencode(f"{host} {unknown}"), "sha256")
        safe = safe.replace(_HIDDEN, TAG + digest.hex()[:8], 1)
    if login is not None:
        user, colon, password = login.partition(":")
        password = unquote(password) if colon else os.environ.get(PASSWORD_VARIABLE, "")
        login = f"{quote(unquote(user), safe='')}:{quote(password, safe='')}@"
    return Address(scheme, f"{scheme}://{host}{safe}", f"{scheme}://{login or ''}{host}{path}")


def without_secrets(text: str) -> str:
    """`text`, with only the safe parts of each address in it, even of a mistyped one."""
    return _IN_TEXT.sub(_shown, text) if re.search("[:=]", text) else text


FastdetError.hide_secrets = without_secrets


def _shown(found: re.Match[str]) -> str:
    whole = found["bare"] or found["place"]
    place = whole.rstrip("'\":,.;)>")
    scheme, ending = found["scheme"] or "", whole[len(place) :]
    _, host, path = _split(place)
    is_web_page = scheme in ("http://", "https://") and host and not re.search("[@?=]", place)
    if not place or is_web_page or (found["bare"] and os.path.lexists(place)):
        return found[0]
    if host is None:
        return f"{scheme}{_HIDDEN}{ending}"
    tag = re.search(rf"{re.escape(TAG)}[0-9a-f]{{8}}", path)  # It is a camera's name already.
    safe = _sifted(path)[0].replace(_HIDDEN, tag[0] if tag else _HIDDEN, 1)
    return f"{scheme}{host}{safe}{ending}"


def _split(place: str) -> tuple[str | None, str | None, str]:
    """The login, the host with its port, and the path with its query.

    Passwords hold "@", "/" and "#" unescaped, so the login ends at the last "@" outside a query.
    """
    for start in 0, *(at.end() for at in re.finditer("@", place)):
        if parts := _HOST_AND_PATH.fullmatch(place, start):
            before, at, _ = (path := parts[2] or "").partition("@")
            if not at or _IN_A_QUERY.search(before):
                return place[: start - 1] if start else None, parts[1], path
    return None, None, ""


def _sifted(path: str) -> tuple[str, str]:
    """`path` with stars for all that is not known to be safe, and what of that is not a login."""
    start = _SAFE_START.match(path)
    assert start
    safe, unknown = start[0], ""
    for piece in _PIECE.finditer(path, start.end()):
        separator, setting, login = piece.groups()
        if setting:
            safe += separator[-1:] + setting
        elif piece[0]:
            safe += "" if safe.endswith(_HIDDEN) else separator[:1] + _HIDDEN
            unknown += "" if login else piece[0]
    return safe, unknown


@cache
def _private_key() -> bytes:
    """The key of the digests in names. Without one, guesses at a secret could be checked."""
    key = os.urandom(32)
    with suppress(OSError, RuntimeError):  # Without a home, a name holds for one process.
        folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "fastdet")
        path, draft = folder / "camera-key", folder / f"camera-key.{os.urandom(8).hex()}"
        if not path.exists():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            try:
                draft.touch(0o600)
                draft.write_bytes(key)
                with suppress(FileExistsError):  # Of jobs that start together, the first one wins.
                    os.link(draft, path)
            finally:
                draft.unlink()
        if len(stored := path.read_bytes()) == len(key):
            return stored
    return key
