"""A local web server that can misbehave. It also answers as the Hugging Face hub does for a file."""

import hashlib
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants, file_download, hf_hub_url

PAGE = b"<!DOCTYPE html>\n<html><body>Sign in</body></html>"


def use_hub(url, assign=setattr):
    assign(constants, "ENDPOINT", url)
    for module in (constants, file_download):  # Older clients keep a copy.
        if hasattr(module, "HUGGINGFACE_CO_URL_TEMPLATE"):
            assign(module, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    assert hf_hub_url("lab/net", "config.json").startswith(url), "the tests would ask the real hub"
    assign(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _start(self, status, body, sized=True):
        self.send_response(status)
        if sized:
            self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", "c" * 40)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()

    def do_HEAD(self):
        self._start(200 if self.path in self.server.files else 404, self.server.files.get(self.path, b""))

    def do_GET(self):
        self.server.gets[self.path] += 1
        faults = self.server.faults.get(self.path)
        fault, body = faults.pop(0) if faults else None, self.server.files.get(self.path)
        if body is None or fault == "busy":
            return self._start(404 if body is None else 503, b"")
        self._start(200, body, sized=fault != "cut with no length")
        with suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2])
            if fault == "stall":
                self.server.closing.wait(30)
            if fault == "slow":
                time.sleep(0.8)
            if fault in (None, "slow"):
                self.wfile.write(body[len(body) // 2 :])


class Server(ThreadingHTTPServer):
    """`files` maps a path to its bytes, and `faults` to what goes wrong with each of its next requests."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.faults, self.gets, self.closing = {}, {}, Counter(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, prefix, folder):
        self.files.update({f"{prefix}/{file.name}": file.read_bytes() for file in folder.iterdir()})
        return self.url + prefix + "/"

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()
