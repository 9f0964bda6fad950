"""A hub on loopback, which serves folders as repositories."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

from atom_core.checkpoint import hub as repositories

COMMIT = "1" * 40


class Hub(ThreadingHTTPServer):
    """ORG/REPO is that folder under `root`."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.downloads = []
        self.is_down = False

    def repository(self, name):
        (self.root / name).mkdir(parents=True, exist_ok=True)
        return self.root / name


@contextlib.contextmanager
def running(root):
    with Hub(root) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def point_at(hub, cache, monkeypatch):
    """For this process, which has read the variables already, and for those that it starts."""
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    _forget_answers()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    _forget_answers()


def _forget_answers():
    repositories._listing.cache_clear()
    repositories._download.cache_clear()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        path = unquote(urlsplit(self.path).path)
        parts = path.removeprefix("/api/models").strip("/").split("/") + [""] * 2
        owner, name, *rest = parts
        folder = self.server.root / owner / name
        if self.server.is_down:
            self._answer(403)
        elif not name or not folder.is_dir():
            self._answer(404, {"X-Error-Code": "RepoNotFound"})
        elif rest[0] == "resolve":
            self._send_file(folder, "/".join(rest[2:]).rstrip("/"))
        else:
            self._describe(folder, f"{owner}/{name}", as_tree=rest[0] == "tree")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass

    def _describe(self, folder, name, as_tree):
        files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
        if as_tree:
            answer = [
                {"type": "file", "path": file, "size": path.stat().st_size, "oid": _digest(path)}
                for file, path in files.items()
            ]
        else:
            answer = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
        self._answer(200, {"Content-Type": "application/json"}, json.dumps(answer).encode())

    def _send_file(self, folder, file):
        if not (folder / file).is_file():
            self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
            return
        if self.command == "GET":
            self.server.downloads.append(file)
        self._answer(200, {"ETag": _digest(folder / file), "X-Repo-Commit": COMMIT}, (folder / file).read_bytes())

    def _answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _digest(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()
