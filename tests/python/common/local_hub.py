"""A hub on the loopback interface, for the real clients of models and data sets to talk to."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
from huggingface_hub import HfFileSystem, constants, hf_api
from huggingface_hub.utils import _cache_assets

_FILE = re.compile(r"/((?:datasets/)?[^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_API = re.compile(r"/api/(?:models/)?((?:datasets/)?[^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?")
_RANGE = r"bytes=(\d+)-(\d+)"


class LocalHub:
    def __init__(self, cache, monkeypatch):
        self.after_download = {}  # By a file's name, what happens once when it is fetched.
        self.repositories = {}
        self.downloads = []  # The names of the files that were fetched whole.
        self.parts = []  # The name and the size of each part of a file that was.
        self.token = None  # If there is one, each request needs it.
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        url = self.url = f"http://127.0.0.1:{self._server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        for holder, name, value in (
            (constants, "ENDPOINT", url),
            (constants, "HUGGINGFACE_CO_URL_TEMPLATE", template),
            (constants, "HF_HUB_CACHE", str(cache)),
            (_cache_assets, "HF_ASSETS_CACHE", str(cache / "assets")),
            (constants, "HF_HUB_OFFLINE", False),
            (hf_api.api, "endpoint", url),
            (datasets.config, "HF_ENDPOINT", url),
            (datasets.config, "HF_DATASETS_CACHE", cache / "datasets"),
        ):
            monkeypatch.setattr(holder, name, value)
        # transformers keeps its first client, and so the address of a hub that may be gone.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        monkeypatch.setenv("no_proxy", "*")

    def before_download(self, name):
        self.after_download.pop(name, lambda: None)()

    def commit(self, repository, files):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.repositories.setdefault(repository, {}).update(
            dict.fromkeys(("main", commit), (commit, files))
        )
        return commit

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        HfFileSystem.clear_instance_cache()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if (token := self.server.hub.token) and self.headers["Authorization"] != f"Bearer {token}":
            return self._send(401)
        if api := _API.fullmatch(path):
            repository, action, revision, name = api.groups()
        elif file := _FILE.fullmatch(path):
            (repository, revision, name), action = file.groups(), "resolve"
        else:
            return self._send(404)
        if (revisions := self.server.hub.repositories.get(repository)) is None:
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        if (revision or "main") not in revisions:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = revisions[revision or "main"]
        if action == "resolve":
            return self._send_file(commit, name, files.get(name))
        entries = [
            {"type": "file", "path": path, "size": len(data), "oid": _digest(data)}
            for path, data in files.items()
        ]
        if action == "tree":
            answer = [] if name else entries
        elif action == "paths-info":
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            answer = [entry for entry in entries if entry["path"] in form["paths"]]
        else:
            siblings = [{"rfilename": path} for path in files]
            answer = {"id": repository, "sha": commit, "siblings": siblings}
        return self._send(200, body=json.dumps(answer).encode())

    do_HEAD = do_POST = do_GET  # noqa: N815

    def _send_file(self, commit, name, data):
        if data is None:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_digest(data)}"'}
        if span := re.fullmatch(_RANGE, self.headers.get("Range", "")):
            part = data[int(span[1]) : int(span[2]) + 1]
            self.server.hub.parts.append((name, len(part)))
            headers["Content-Range"] = f"bytes {span[1]}-{int(span[1]) + len(part) - 1}/{len(data)}"
            return self._send(206, headers, part)
        if self.command == "GET":
            self.server.hub.downloads.append(name)
            self.server.hub.before_download(name)
        return self._send(200, headers, data)

    def _send(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def handle(self):
        with suppress(ConnectionError):  # Some tests kill the client.
            super().handle()

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()
