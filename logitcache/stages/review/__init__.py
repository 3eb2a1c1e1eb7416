"""`review`: correct the teacher in the browser."""

import contextlib
import importlib.util
import sys
import webbrowser
from dataclasses import dataclass

from logitcache import console
from logitcache.config.review import ReviewConfig
from logitcache.errors import missing_extra
from logitcache.runtime.process_settings import puts_back_settings
from logitcache.stages.review.session import Session
from logitcache.stages.review.subject import Subject


@dataclass(frozen=True)
class ReviewResult:
    labels: str
    """The list."""
    labelled: int
    unusable: int
    commands: list[str]
    """Those that carry on."""


@puts_back_settings
def review(config: ReviewConfig) -> ReviewResult:
    """Serves the page until its Finish button or Ctrl-C. The address is the first line on stdout."""
    if not importlib.util.find_spec("flask"):
        raise missing_extra("review", "The page")
    from logitcache.stages.review import server

    with server.listening(config.port) as socket, Session(Subject(config)) as session:
        running = server.of(session, socket)
        address = f"http://127.0.0.1:{socket.getsockname()[1]}/"
        with contextlib.suppress(KeyboardInterrupt):
            print(address, file=sys.__stdout__, flush=True)  # a command's other prints go to stderr
            console.say(f"Labels go to {session.subject.labels} as you give them. End with Finish, or Ctrl-C.")
            if not config.no_browser:
                webbrowser.open(address)
            running.serve_forever(0.1)
        return ReviewResult(**session.outcome())
