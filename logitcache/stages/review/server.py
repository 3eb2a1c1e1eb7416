"""The page and its requests, for this machine's own browser alone."""

import contextlib
import errno
import logging
import socket
import threading
from collections.abc import Iterator
from typing import Any

import flask
import pydantic
from werkzeug.serving import BaseWSGIServer, make_server

from logitcache.data.tables.label_file import Mark
from logitcache.errors import ConfigError, LogitcacheError
from logitcache.stages.review.session import Session

HOST, PORT = "127.0.0.1", 8642
SIDES = {"small": 256, "large": 1600}
MOST_PHOTOS = 5000  # in one answer
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_MARKS = pydantic.TypeAdapter(dict[str, Mark | None])
_DESCRIBED = pydantic.TypeAdapter(dict[str, list[str]])


@contextlib.contextmanager
def listening(port: int | None) -> Iterator[socket.socket]:
    """The usual port lets an open page find the command again after a restart."""
    try:
        opened = socket.create_server((HOST, PORT if port is None else port))
    except OSError as error:
        if port is not None or error.errno != errno.EADDRINUSE:
            raise ConfigError(f"Cannot listen on port {port}: {error.strerror}. Give another --port.") from error
        opened = socket.create_server((HOST, 0))
    with opened:
        yield opened


def of(session: Session, opened: socket.socket) -> BaseWSGIServer:
    app = flask.Flask(__name__, static_folder="page", static_url_path="/page")
    app.config.update(TRUSTED_HOSTS=[HOST, "localhost"], MAX_CONTENT_LENGTH=1 << 24)
    app.json.sort_keys = False  # type: ignore[attr-defined]
    request, subject = flask.request, session.subject

    @app.before_request
    def refuse_other_sites() -> None:
        own = request.host_url.rstrip("/")
        is_own = request.headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
        if not is_own or request.headers.get("Origin", own) != own:
            flask.abort(403)

    @app.after_request
    def add_headers(response: flask.Response) -> flask.Response:
        response.headers.update(HEADERS)
        return response

    @app.errorhandler(LogitcacheError)
    @app.errorhandler(pydantic.ValidationError)
    @app.errorhandler(OSError)
    def explain(error: Exception) -> Any:
        return {"error": str(error)}, 409

    def photo_of(id: str) -> int:
        if id not in subject.place_of:
            flask.abort(404)
        return subject.place_of[id]

    @app.get("/")
    def page() -> Any:
        return app.send_static_file("index.html")

    @app.get("/photo/<any(small, large):size>/<id>")
    def picture(size: str, id: str) -> Any:
        headers = {"Content-Type": "image/jpeg", "Cache-Control": "private, max-age=3600"}
        return subject.picture(photo_of(id), SIDES[size]), headers

    @app.get("/api/state")
    def state() -> Any:
        return session.state()

    @app.get("/api/photos")
    def photos() -> Any:
        start, count = (max(0, request.args.get(key, 0, int)) for key in ("start", "count"))
        return session.photos(request.args.get("view", "queue"), start, min(count, MOST_PHOTOS))

    @app.post("/api/marks")
    def mark() -> Any:
        marks = {photo_of(id): mark for id, mark in _MARKS.validate_python(request.json).items()}
        return {subject.ids[photo]: mark for photo, mark in session.mark(marks).items()}

    @app.post("/api/classes")
    def describe() -> Any:
        return dict(session.describe(_DESCRIBED.validate_python(request.json)))

    @app.post("/api/finish")
    def finish() -> Any:
        response = flask.jsonify(session.outcome())
        response.call_on_close(threading.Thread(target=server.shutdown).start)
        return response

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server(HOST, 0, app, threaded=True, fd=opened.fileno())
    return server
