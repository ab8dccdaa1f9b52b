"""A Hub on loopback that has one model to download."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from huggingface_hub import constants

from argonne import hub as client

REPO = "ada/tiny"


def sha1(content):
    return hashlib.sha1(content).hexdigest()


class Hub(BaseHTTPRequestHandler):
    download_error = ()  # the status and the code that every download gets

    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.asked.append(path)
        if f"/{REPO}/" not in f"{path}/":
            return self.refuse(404, "RepoNotFound")
        kind, revision, name = [*path.partition(f"/{REPO}/")[2].split("/", 2), "", ""][:3]
        commits = {sha1(branch.encode()): branch for branch in self.server.branches}
        branch = commits.get(revision, revision or "main")
        if branch not in self.server.branches:
            return self.refuse(404, "RevisionNotFound")
        commit, files = sha1(branch.encode()), self.server.branches[branch]
        if kind == "resolve" and self.download_error:
            return self.refuse(*self.download_error)
        if kind == "resolve" and name not in files:
            return self.refuse(404, "EntryNotFound")
        if kind == "resolve":
            return self.answer(200, files[name], {"X-Repo-Commit": commit, "ETag": sha1(files[name])})
        tree = [{"type": "file", "path": name, "size": len(data), "oid": sha1(data)} for name, data in files.items()]
        info = {"id": REPO, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(200, json.dumps(tree if kind == "tree" else info).encode(), {})

    do_HEAD = do_GET

    def refuse(self, status, code):
        self.answer(status, b"{}", {"X-Error-Code": code})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        """Keeps stderr for what the product says."""


def point_at(monkeypatch, port):
    address = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")


@contextmanager
def serve(monkeypatch, cache):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.branches = {"main": {"a.json": b"new", "big.bin": b"unwanted"}, "v1": {"a.json": b"old"}}
    server.asked = []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    point_at(monkeypatch, server.server_port)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(client, "_silent_until", {})
    client._announce_once.cache_clear()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def publish(hub, folder):
    hub.branches["main"] = {path.name: path.read_bytes() for path in folder.iterdir()}
