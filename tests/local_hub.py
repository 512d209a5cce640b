"""A stand-in for the Hub on this machine, with as much of its API as pushing and downloading use."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants, hf_api

TOKEN = "hf_secret"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _reply(self, body, status=200, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.path == "/api/validate-yaml":
            return self._reply({})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._reply({"error": "Invalid credentials"}, 401)
        if self.path == "/api/repos/create":
            name = "{organization}/{name}".format(**json.loads(body))
            hub.repositories.setdefault(name, {})
            return self._reply({"url": f"{hub.url}/{name}"})
        name, action = re.match(r"/api/models/([^/]+/[^/]+)/(\w+)", self.path).groups()
        if action == "preupload":
            files = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return self._reply({"files": files})
        files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
        hub.repositories[name] |= {file["path"]: base64.b64decode(file["content"]) for file in files}
        return self._reply({"commitUrl": f"{hub.url}/{name}/commit/0", "commitOid": "0"})

    def do_GET(self):
        parts = re.match(
            r"(/api/models|/api/datasets)?(?:/datasets)?/([^/]+/[^/?]+)/?(\w*)/?[^/?]*/?([^?]*)", self.path
        )
        api, name, action, file = parts.groups() if parts else [None] * 4
        if (files := self.server.repositories.get(name)) is None:
            return self._reply({}, 404, X_Error_Code="RepoNotFound")
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        if api and action == "tree":
            listed = [
                {"type": "file", "path": n, "size": len(c), "oid": hashlib.sha1(c).hexdigest()}
                for n, c in files.items()
            ]
            return self._reply([] if file else listed)
        if api:
            siblings = [
                {"rfilename": n, "size": len(c), "blobId": hashlib.sha1(c).hexdigest()} for n, c in files.items()
            ]
            return self._reply({"id": name, "sha": commit, "siblings": siblings})
        if name in self.server.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._reply({}, 401, X_Error_Code="GatedRepo")
        if file not in files:
            return self._reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self._reply(files[file], X_Repo_Commit=commit, ETag=hashlib.sha1(files[file]).hexdigest())

    do_HEAD = do_GET


@contextmanager
def serving(monkeypatch):
    """Points the real client at it. `repositories` holds each one's files, and those in `gated` need `TOKEN`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.url, hub.repositories, hub.gated = f"http://127.0.0.1:{hub.server_port}", {}, set()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        given = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        for name, value in (given | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        # transformers keeps a client of its own, with the address that it first saw.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
