"""A Hugging Face hub on loopback, with one repository and a second server for large files."""

import hashlib
import json
import struct
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

REPOSITORY = "someone/tiny"
LARGE = (".safetensors", ".gguf")


@dataclass
class Request:
    server: str
    method: str
    path: str
    authorization: str | None
    start: int


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        request = Request(
            "hub" if self.server is hub.servers[0] else "storage",
            self.command,
            unquote(urlsplit(self.path).path),
            self.headers["Authorization"],
            int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")[0]),
        )
        hub.requests.append(request)
        status, headers, body = hub.answer(request)
        self.send_response(status)
        shared = {"Access-Control-Allow-Origin": "*", "Access-Control-Expose-Headers": "ETag"}
        for name, value in {"Content-Length": len(body), **shared, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
        if "X-Stall" in headers:
            self.rfile.read()  # until the client leaves

    do_HEAD = do_GET

    def do_OPTIONS(self):
        self.send_response(204)
        self.send_header("Access-Control-Allow-Origin", "*")
        self.send_header("Access-Control-Allow-Headers", "Authorization, Range")
        self.end_headers()

    def log_message(self, *arguments):
        pass


class MockHub:
    def __init__(self):
        self.files = {}
        self.commit = "c0" * 20
        self.etags = {}  # in place of the true ones
        self.status = 200  # of every answer from the hub
        self.faults = []  # each turns one answer from storage into another
        self.requests = []
        self.servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
        self.url, self.storage_url = (f"http://127.0.0.1:{s.server_port}" for s in self.servers)
        for server in self.servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def downloads(self):
        """The name and first byte of each download of a large file."""
        gets = [r for r in self.requests if r.server == "storage" and r.method == "GET"]
        return [(request.path[1:], request.start) for request in gets]

    def etag(self, name):
        data = self.files[name]
        git = hashlib.sha1(b"blob %d\0" % len(data) + data)
        return self.etags.get(
            name, (hashlib.sha256(data) if name.endswith(LARGE) else git).hexdigest()
        )

    def contents(self, name, start, headers):
        data = self.files[name]
        if start == 0:
            return 200, headers, data
        return (
            206,
            {**headers, "Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"},
            data[start:],
        )

    def answer(self, request):
        if request.server == "storage":
            answer = self.contents(request.path[1:], request.start, {"ETag": '"not-the-hash"'})
            return self.faults.pop(0)(*answer) if self.faults else answer
        if self.status != 200:
            return self.status, {}, b"<html>"
        if request.path == f"/api/models/{REPOSITORY}/revision/main":
            siblings = [
                {"rfilename": name, "size": len(data), "blobId": self.etag(name)}
                for name, data in self.files.items()
            ]
            return 200, {}, json.dumps({"sha": self.commit, "siblings": siblings}).encode()

        name = request.path.split("/", 5)[-1]
        if f"/{REPOSITORY}/" not in request.path or name not in self.files:
            return 404, {}, b""
        headers = {"X-Repo-Commit": self.commit, "X-Linked-Etag": f'"{self.etag(name)}"'}
        if name.endswith(LARGE):
            location = f"{self.storage_url}/{quote(name)}"
            return (
                302,
                {**headers, "X-Linked-Size": len(self.files[name]), "Location": location},
                b"",
            )
        if "/resolve/" in request.path:
            return (
                307,
                {**headers, "Location": f"/{REPOSITORY}/cached/{self.commit}/{quote(name)}"},
                b"moved",
            )
        return self.contents(
            name, request.start, {"X-Repo-Commit": self.commit, "ETag": f'W/"{self.etag(name)}"'}
        )


def empty_gguf(part=0, parts=1):
    keys = {b"split.no": part, b"split.count": parts}
    entries = (struct.pack(f"<Q{len(k)}sIH", len(k), k, 2, value) for k, value in keys.items())
    return struct.pack("<4sIQQ", b"GGUF", 3, 0, len(keys)) + b"".join(entries)


def intercept(hub, part, *answers):
    """Gives these answers, each once, to the hub's next requests whose path holds `part`."""
    usual, answers = hub.answer, list(answers)

    def answer(request):
        wanted = answers and request.server == "hub" and part in request.path
        return answers.pop(0) if wanted else usual(request)

    hub.answer = answer
