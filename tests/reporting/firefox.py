"""Drive Debian's Firefox through Marionette, since Playwright requires its own build of Firefox."""

import base64
import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

from tests.reporting.browser import TIMEOUT_MS

PREFERENCES = {"marionette.port": 0, "webgl.force-enabled": True}


class Firefox:
    """A WebDriver session on ``stream``. Each message is its length, a colon and JSON."""

    def __init__(self, stream):
        self._stream = stream
        self._read_message()  # the greeting
        self.send("NewSession")

    def _read_message(self):
        length = b"".join(iter(lambda: self._stream.read(1) or b":", b":"))
        return json.loads(self._stream.read(int(length)))

    def send(self, command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._read_message()
        assert error is None, error
        return result

    def evaluate(self, expression):
        return self.send("ExecuteScript", script=f"return {expression}", args=[])["value"]

    def get_text(self, selector):
        return self.evaluate(f"document.querySelector({selector!r}).textContent")

    def click(self, x, y):
        """Click at the viewport coordinates ``x, y``."""
        steps = [
            {"type": "pointerMove", "x": round(x), "y": round(y)},
            {"type": "pointerDown", "button": 0},
            {"type": "pointerUp", "button": 0},
        ]
        self.send("PerformActions", actions=[{"type": "pointer", "id": "mouse", "actions": steps}])

    def print_a4(self):
        return base64.b64decode(self.send("Print", page={"width": 21, "height": 29.7})["value"])

    def capture_png(self, selector):
        element = self.send("FindElement", using="css selector", value=selector)["value"]
        (element_id,) = element.values()
        return base64.b64decode(self.send("TakeScreenshot", id=element_id)["value"])


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_MS / 1000
    while not condition():
        assert time.monotonic() < deadline, "The condition was not met before the timeout."
        time.sleep(0.1)


@contextmanager
def run_process(command, **options):
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def launch_firefox(executable, profile_directory):
    """Start ``executable`` offline with a new profile, and yield its session.

    It runs on a virtual display, because headless Firefox has no WebGL.
    """
    preferences = [f"user_pref({json.dumps(item)[1:-1]});" for item in PREFERENCES.items()]
    (profile_directory / "user.js").write_text("\n".join(preferences))
    port_path = profile_directory / "MarionetteActivePort"
    with ExitStack() as stack:
        server_command = [
            "Xvfb",
            "-displayfd",
            "1",
            "-nolisten",
            "tcp",
            "-screen",
            "0",
            "1280x1200x24",
        ]
        server = stack.enter_context(run_process(server_command, stdout=subprocess.PIPE))
        environment = os.environ | {"DISPLAY": f":{int(server.stdout.readline())}"}
        command = [executable, "--offline", "--marionette", "--profile", profile_directory]
        stack.enter_context(run_process(command, stdout=subprocess.DEVNULL, env=environment))
        wait_until(lambda: port_path.exists() and port_path.read_text())
        address = ("127.0.0.1", int(port_path.read_text()))
        connection = stack.enter_context(socket.create_connection(address, TIMEOUT_MS / 1000))
        yield Firefox(stack.enter_context(connection.makefile("rwb")))
