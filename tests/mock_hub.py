"""A mock of the Hugging Face hub, on the loopback address."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    """It has one repository, owner/repo."""

    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        name = path.split("/", 5)[-1]
        if path.startswith("/api/models/owner/repo/tree/"):
            entries = [{"type": "file", "path": n, "size": len(data), "oid": etag(data)} for n, data in files.items()]
            self.answer(200, json.dumps(entries).encode())
        elif path.startswith("/api/models/owner/repo"):
            self.answer(200, json.dumps({"id": "owner/repo", "sha": COMMIT}).encode())
        elif path.startswith("/owner/repo/resolve/") and name in files:
            self.server.fetched += [name] * (self.command == "GET")
            self.answer(200, files[name])
        else:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        usual = {"Content-Length": len(body), "ETag": f'"{etag(body)}"', "X-Repo-Commit": COMMIT}
        for header in (usual | (headers or {})).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def etag(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def serving(files):
    """`files` are bytes by their names. The server has its `address`, and lists the names that were `fetched`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.fetched, server.address = files, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
