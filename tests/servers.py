"""Real servers on loopback: moto's S3 server, and a web server that can hold up, fail and cut its replies."""

import contextlib
import html
import http.client
import http.server
import re
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from support import free_port

from logitcache.cache import remote_shards

FAULTS = ("503", "cut", "500", "drop", "429")


class Request(NamedTuple):
    method: str
    path: str
    range: str | None
    fault: str | None
    query: str
    time: float


def finish_fetching_ahead():
    """Until then the spool's entries come and go, and the server's log grows."""
    for thread in threading.enumerate():
        if thread.name == remote_shards.THREAD_NAME:
            thread.join()


class WebServer(http.server.ThreadingHTTPServer):
    """Serves `folder`, or passes each request on to the port `upstream`. Its attributes may change at any time."""

    request_queue_size = 512

    def __init__(self, folder=None, upstream=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder and Path(folder).absolute()
        self.upstream = upstream
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.ranges = True
        self.listings = False
        self.versions = True
        self.gate = None  # a function that each request calls, and that may hold it up
        self.fail_every = 0  # each of FAULTS in turn
        self.fault = lambda method, path: None  # one of FAULTS, "hang", "expired" or another status
        self.signature = None  # the only query string that is let in
        self.retry_after = None  # the header that comes with a fault's status
        self.redirects = {}  # from a path to its Location
        self.log = []
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        finish_fetching_ahead()  # or it would go on into the next test's spool
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # a client may hang up
            super().handle_error(request, client_address)

    def asked(self, ending, method="GET"):
        return [each for each in self.log if each.method == method and each.path.endswith(ending)]


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        path, _, query = self.path.partition("?")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with server.lock:
            fault = server.fault(self.command, path)
            turn, rest = divmod(len(server.log) + 1, server.fail_every or 10**9)
            fault = fault or (None if rest else FAULTS[turn % len(FAULTS)])
            server.log.append(Request(self.command, path, self.headers.get("Range"), fault, query, time.time()))
        if server.gate:
            server.gate()
        if fault == "hang":  # until the client hangs up
            self.connection.recv(1)
        if fault == "expired":  # as real servers do, it repeats the request
            self._reply(403, {}, f"<Error><Code>AccessDenied</Code>Request has expired: {self.path}</Error>".encode())
        elif fault and fault.isdigit():
            self._reply(int(fault), {"Retry-After": server.retry_after} if server.retry_after else {}, b"")
        elif path in server.redirects:
            self._reply(302, {"Location": server.redirects[path].encode().decode("latin-1")}, b"")
        elif server.signature and query != server.signature:
            self._reply(403, {}, f"Bad signature {query}".encode())
        elif fault not in ("drop", "hang"):
            self._reply(*(self._passed_on(body) if server.upstream else self._file(path)), cut=fault == "cut")
        if fault in ("drop", "hang", "cut"):
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _reply(self, status, headers, body, cut=False):
        if cut and not body:  # the request has been carried out, and the client never learns that
            return
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def _passed_on(self, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as connection:
            headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            connection.request(self.command, self.path, body, headers)
            reply = connection.getresponse()
            skipped = ("connection", "transfer-encoding", "server", "date")
            return reply.status, {k.title(): v for k, v in reply.getheaders() if k.lower() not in skipped}, reply.read()

    def _file(self, path):
        server = self.server
        file = server.folder / unquote(path).lstrip("/")
        if file.is_dir() and server.listings:
            names = [child.name + "/" * child.is_dir() for child in file.iterdir()]
            links = "".join(f'<a href="{quote(name)}">{html.escape(name)}</a>' for name in names)
            return 200, {"Content-Type": "text/html"}, f'<a href="../">up</a><a href="?C=N">sort</a>{links}'.encode()
        if not file.is_file():
            return 404, {}, b"not found"
        data = file.read_bytes()
        headers = {"ETag": f'"{file.stat().st_mtime_ns}"'} if server.versions else {}
        if not server.ranges or not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return 200, headers, data
        start, end = int(span[1]), min(int(span[2]) + 1, len(data))
        if start >= end:
            return 416, headers, b""
        return 206, headers | {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}, data[start:end]


@contextlib.contextmanager
def s3_server():
    """Yields its port."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", int(port))):
                    break
                assert process.poll() is None, "moto's server did not start"
                time.sleep(0.05)
            yield int(port)
        finally:
            process.kill()


def s3_environment(endpoint):
    """Made-up keys, and no way to any other address or to this machine's own credentials."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "MADEUPKEYID4TESTS",
        "AWS_SECRET_ACCESS_KEY": "made/up/secret/for/tests",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/nonexistent",
        "AWS_SHARED_CREDENTIALS_FILE": "/nonexistent",
    }


class Bucket:
    """A new bucket. logitcache reaches it through `front`, which can fail; the methods here go straight to it."""

    def __init__(self, client, name, front):
        self.client = client
        self.name = name
        self.front = front
        self.url = f"s3://{name}"
        client.create_bucket(Bucket=name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def keys(self, prefix=""):
        return [
            each["Key"] for each in self.client.list_objects_v2(Bucket=self.name, Prefix=prefix).get("Contents", [])
        ]

    def upload(self, *paths):
        for path in map(Path, paths):
            for file in filter(Path.is_file, [path, *path.rglob("*")]):
                self.put(file.as_posix(), file.read_bytes())
