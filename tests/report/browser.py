"""Using a report's page from the disk, in headless Chromium, through its DevTools pipe."""

import base64
import json
import os
import select
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest

CHROMIUM = os.environ.get("FASTDET_CHROMIUM") or shutil.which("chromium")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs chromium, or FASTDET_CHROMIUM")
_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --remote-debugging-pipe"
)
_HELPERS = """
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((x) => x.textContent);
const enter = (id, value) => Object.assign(byId(id), { value }).dispatchEvent(new Event("input"));
"""
_KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "ArrowRight": 39}
_PATIENCE = 120


class Browser:
    def __init__(self, process):
        self._process, self._unread, self._numbers, self._session = process, b"", count(), {}
        self.errors = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        self.call("Runtime.enable")

    def call(self, method, **params):
        request = {"id": next(self._numbers), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != request["id"]:
            if message.get("method") == "Runtime.exceptionThrown":
                self.errors.append(message["params"])
        return message.get("result", message)

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], _PATIENCE)[0], "no answer"
            piece = os.read(self._process.stdout.fileno(), 2**20)
            assert piece, "Chromium has ended"
            self._unread += piece
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def open(self, page, width=1200, height=900):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.load("Page.navigate", url=Path(page).absolute().as_uri())

    def load(self, method, **params):
        """Call a method that loads a document, and wait for that."""
        self.run("window.isOld = true")
        self.call(method, **params)
        self.until("!window.isOld && document.readyState === 'complete'")

    def _evaluate(self, script):
        expression = f"(() => {{ {_HELPERS} {script} }})()"
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)

    def run(self, script):
        """What a function with this body returns."""
        answer = self._evaluate(script)
        assert "exceptionDetails" not in answer, answer
        assert not self.errors
        return answer["result"].get("value")

    def back(self):
        """The page may be gone before it answers, so the caller waits for what comes instead."""
        self._evaluate("history.back()")

    def value(self, expression):
        return self.run(f"return {expression}")

    def until(self, condition):
        deadline = time.monotonic() + _PATIENCE
        while self._evaluate(f"return !!({condition})").get("result", {}).get("value") is not True:
            assert time.monotonic() < deadline, condition
            time.sleep(0.02)

    def click(self, selector):
        """With the mouse, so this fails on what is hidden or covered."""
        x, y = self.run(f"""
            const node = all({json.dumps(selector)})[0];
            node.scrollIntoView({{ block: "center" }});
            const {{ x, y, width, height }} = node.getBoundingClientRect();
            return [x + width / 2, y + height / 2];
        """)
        for kind in "mousePressed", "mouseReleased":
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def press(self, key):
        code = {"key": key, "windowsVirtualKeyCode": _KEY_CODES[key]}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" * (key == "Enter"), **code)
        self.call("Input.dispatchKeyEvent", type="keyUp", **code)

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])


@contextmanager
def chromium():
    as_root = ["--no-sandbox"] * (os.geteuid() == 0)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        words = [CHROMIUM, *_FLAGS.split(), *as_root, f"--user-data-dir={profile}"]
        # It reads from descriptor 3, and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *words]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            try:
                yield Browser(process)
            finally:
                process.terminate()


def in_page(page, script, width=1200):
    """What the script returns, once the page has loaded in a browser of its own."""
    with chromium() as browser:
        browser.open(page, width)
        return browser.run(script)
