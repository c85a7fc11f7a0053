"""Why a camera turned FFmpeg away, which FFmpeg's own errors do not say."""

import re
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from fastdet.addresses import Address

_SECONDS_TO_ANSWER = 3.0
_LONGEST_HEADERS = 2**16


def unsupported_demand(address: Address) -> str | None:
    """What the camera insists on that FFmpeg cannot do, going by its answer to one request."""
    headers = _answer(address)
    if re.search(r"^location:\s*(https|rtsps):", headers, re.I | re.M):
        return (
            "the camera redirects to an encrypted address, which is not supported. "
            "Allow plain HTTP or RTSP in its settings"
        )
    # FFmpeg answers the last digest challenge, and only with MD5.
    digests = re.findall(r"^www-authenticate:\s*digest(.*)", headers, re.I | re.M)
    if digests and (hashed := re.search(r'algorithm="?(SHA[\d-]+)', digests[-1], re.I)):
        return (
            f"the camera asks for a {hashed[1].rstrip('-')} digest login, which is not supported. "
            "Choose MD5 alone in its settings"
        )
    return None


def _answer(address: Address) -> str:
    """The headers of the answer to a request without a login, which cannot lock an account."""
    received = b""
    with suppress(OSError, ValueError):
        parts = urlsplit(address.url)
        host = parts.netloc.rpartition("@")[2]
        target = (parts.path or "/") + f"?{parts.query}" * bool(parts.query)
        port, request = {
            "http": (80, f"GET {target} HTTP/1.1\r\nHost: {host}\r\nConnection: close"),
            "rtsp": (554, f"DESCRIBE rtsp://{host}{target} RTSP/1.0\r\nCSeq: 1"),
        }[address.kind]
        place = parts.hostname, parts.port or port
        with socket.create_connection(place, _SECONDS_TO_ANSWER) as camera:
            camera.sendall(f"{request}\r\n\r\n".encode())
            while b"\r\n\r\n" not in received and len(received) < _LONGEST_HEADERS:
                if not (block := camera.recv(4096)):
                    break
                received += block
    return received.partition(b"\r\n\r\n")[0].decode("latin-1")
