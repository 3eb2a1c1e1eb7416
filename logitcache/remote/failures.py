"""Tells a failure that may pass from one that will not, and puts it in words that hold no secret."""

import contextlib
import email.utils
import errno
import http
import os
import re
import ssl
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from logitcache.errors import CacheError, first_line, without_secrets
from logitcache.remote.address import Address

AGAIN = "Finished work is kept: run the same command again to resume."
_KEYS = {
    "s3": "Check the AWS credentials; for a public bucket, set FSSPEC_S3_ANON=true.",
    "gs": "Check GOOGLE_APPLICATION_CREDENTIALS; for a public bucket, set FSSPEC_GS_TOKEN=anon.",
    "az": "Check AZURE_STORAGE_ACCOUNT_NAME and its key or signature.",
    "hf": "Check HF_TOKEN, or run `hf auth login`.",
}
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|HF|FSSPEC)_.*(KEY|SECRET|TOKEN|PASSWORD|CONNECTION_STRING).*")
_SHORTEST_SECRET = 6
_BUSY = (408, 425, 429)
_CUT = ("PayloadError", "ServerDisconnected", "ConnectionReset", "ConnectionClosed", "IncompleteRead")
_PASSING_S3_CODES = ("RequestTimeout", "ConditionalRequestConflict", "BadDigest", "IncompleteBody")


class BadReply(Exception):
    """A web server's reply that cannot be used. `status` is None for one that was cut short."""

    def __init__(self, text: str, status: int | None = None, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(text)
        self.status = status
        self.headers = headers


class Failure(NamedTuple):
    may_pass: bool
    cause: str
    remedy: str = ""
    retry_after: float = 0.0  # the pause that the server asks for, in seconds


def changed(url: Address) -> CacheError:
    return CacheError(
        f"{url} has changed since this command opened it. Restore it, or run the command again to read it as it is "
        "now: finished work is kept.",
        "changed_image",
    )


def judge(url: Address, error: BaseException) -> Failure:
    causes = list(_causes(error))
    status = status_of(error)
    text = " ".join(f"{type(each).__name__} {each}" for each in causes)
    # The server's own words may repeat the request, so only its status is told.
    cause = f"the server answered {status} {_phrase(status)}".strip() if status else _in_words(url, error, text)
    if status and (status >= 500 or status in _BUSY or any(code in text for code in _PASSING_S3_CODES)):
        return Failure(True, cause, retry_after=max(map(_retry_after, causes)))
    if status in (400, 401, 403, 410) and "expired" in text.lower():
        if url.query:
            return Failure(False, f"its signature has expired ({cause})", "Give a newly signed URL.")
        return Failure(False, f"the credentials have expired ({cause})", "Renew them.")
    if status in (401, 403) or isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
        return Failure(False, f"access is refused ({cause})", _way_in(url))
    if any("Credential" in type(each).__name__ for each in causes):
        return Failure(False, cause, _way_in(url))
    if any(isinstance(each, ssl.SSLCertVerificationError) for each in causes):
        return Failure(False, "its certificate is not trusted", "SSL_CERT_FILE names other certificates to trust.")
    if status and status >= 300:
        return Failure(False, cause)
    # Each library has its own errors for timeouts and cut connections, but these three are never one of them.
    return Failure(not isinstance(error, ValueError | TypeError | NotImplementedError), cause)


def status_of(error: BaseException) -> int | None:
    return next(filter(None, map(_status, _causes(error))), None)


def is_local(error: BaseException) -> bool:
    """Whether it is this machine's disk that has failed."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def is_taken(error: BaseException) -> bool:
    """Whether a write that must not overwrite has found an object there."""
    return isinstance(error, FileExistsError) or 412 in map(_status, _causes(error))


def is_unreachable(error: BaseException) -> bool:
    return any(type(each).__name__ in ("gaierror", "ConnectionRefusedError") for each in _causes(error))


def _way_in(url: Address) -> str:
    if url.query:
        return "Its signature may have expired, or may not cover this file: give a newly signed URL."
    if url.is_web:
        return "If the URL needs a signature or a password, give it: a cache or a run never remembers one."
    return _KEYS[url.scheme]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _status(error: BaseException) -> int | None:
    """The HTTP status, wherever the library keeps it."""
    if type(error).__module__.startswith("aiohttp"):  # it makes up a 400 for a reply that was cut short
        return None
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    found = (getattr(holder, name, None) for holder in (error, response) for name in ("status", "status_code", "code"))
    return next((value for value in found if isinstance(value, int)), None)


def _retry_after(error: BaseException) -> float:
    """That header, which has seconds or a date, wherever the library keeps it."""
    response = getattr(error, "response", error)
    if isinstance(response, dict):
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
    else:
        headers = getattr(response, "headers", None)
    text = (headers or {}).get("retry-after", "").strip()
    if re.fullmatch(r"\d{1,9}(\.\d+)?", text):
        return float(text)
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(text):
            return max(email.utils.mktime_tz(date) - time.time(), 0)
    return 0


def _phrase(status: int) -> str:
    return next((known.phrase for known in http.HTTPStatus if known == status), "")


def _in_words(url: Address, error: BaseException, all_causes: str) -> str:
    if "Timeout" in all_causes:
        return "the server did not answer in time"
    if any(name in all_causes for name in _CUT):
        return "the connection was cut"
    secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.fullmatch(name)]
    secrets += [url.query, url.login, *(pair.partition("=")[2] for pair in url.query.split("&"))]
    text = without_secrets(str(error))
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return first_line(Exception(text or type(error).__name__))
