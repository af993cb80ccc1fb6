"""A loopback server that answers as the Hugging Face hub does, for a few made-up models."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants, hf_api

COMMIT = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = re.match(r"(/api/models)?/(\w+/[\w.-]+)(?:/(\w+)/(\w+))?/?([^?]*)", self.path)
        if not route or route[2] not in self.server.models:
            return self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        _, name, kind, revision, file = route.groups()
        files = self.server.models[name]
        if revision not in (None, "main", COMMIT):
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if kind == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(data), "oid": digest(data)}
                for path, data in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if kind != "resolve":
            siblings = [{"rfilename": path} for path in files]
            info = {"id": name, "sha": COMMIT, "siblings": siblings}
            return self.reply(200, json.dumps(info).encode())
        if name.endswith("/gated"):
            return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        if file not in files:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, files[file][int(span[1]) : int(span[2]) + 1])
        self.server.fetched.add(file)
        return self.reply(200, files[file], {"X-Repo-Commit": COMMIT, "ETag": digest(files[file])})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def local_hub(models, home):
    """`models` maps a name to its files. `.env` points a process at it, `.fetched` fills up."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.models, server.fetched = models, set()
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def use_in_this_process(hub, monkeypatch):
    """The hub's client has read its variables already."""
    endpoint = hub.env["HF_ENDPOINT"]
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", hub.env["HF_HUB_CACHE"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def weights_fetched(hub):
    return sorted(name for name in hub.fetched if name.endswith(".safetensors"))
