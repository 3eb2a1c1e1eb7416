"""What passes is retried; what does not stops a run after a checkpoint; and no secret gets out."""

import email.utils
import functools
import os
import queue
import tarfile
import time
import traceback
from pathlib import Path

import pytest
from servers import finish_fetching_ahead
from support import STUDENT, assert_same_weights, cli, everything_in, free_port, log_lines, start_ranks

import logitcache
from logitcache.errors import LogitcacheError, RemoteError
from logitcache.remote import client
from logitcache.remote.url import Url
from logitcache.text import read_yaml

DISTILL = ["distill", "--student", "resnet10t", *STUDENT, "--epochs", "3", "--set", "decoded_mb=0"]
SECRET = "S3CR3TSIGNATURE"


@pytest.fixture
def given(web, monkeypatch):
    """The flags for a signed cache and signed tars, which do not fit the spool."""
    for name in ("data", "val"):
        with tarfile.open(f"{name}.tar", "w") as archive:
            archive.add(name)
    logitcache.copy(logitcache.CopyConfig(output="site"))
    monkeypatch.setenv("LOGITCACHE_SPOOL_MB", "0.05")
    web.signature = f"Expires=1&Signature={SECRET}"
    urls = {"--cache": "site", "--data": "data.tar", "--val": "val.tar"}
    return [word for flag, name in urls.items() for word in (flag, f"{web.url}/{name}?{web.signature}")]


def after(count, ending, fault):
    """A fault for every request for that file but the first few."""
    asked = []

    def decide(method, path):
        if path.endswith(ending):
            asked.append(path)
            return fault if len(asked) > count else None

    return decide


def assert_no_secret(*texts):
    finish_fetching_ahead()
    assert not any(SECRET in text for text in texts)
    for path, data in everything_in("..").items():
        assert SECRET not in str(path) and SECRET.encode() not in (data or b""), path


@pytest.mark.parametrize(
    "loader", [["-j", "0"], pytest.param(["-j", "1", "--set", "start_method=spawn"], marks=pytest.mark.slow)]
)
def test_one_request_in_twenty_fails_and_the_weights_are_the_same(web, given, spool, loader):
    cli(*DISTILL, "--val", "val", "--output", "here")
    web.fail_every = 20
    result = cli(*DISTILL, *given, *loader, "--output", "there")
    assert_same_weights("here", "there")
    assert sum(request.fault is not None for request in web.log) >= 5
    finish_fetching_ahead()
    assert sum(path.stat().st_size for path in spool.rglob("*") if path.is_file()) <= 50_000
    assert read_yaml(Path("there/config.yaml"))["distill"]["cache"] == f"{web.url}/site"
    assert_no_secret(result.output)


@pytest.mark.parametrize(
    ("ending", "count", "fault", "cause"),
    [
        ("data.tar", 90, "expired", "signature has expired"),
        ("data.tar", 90, "503", "503 Service Unavailable. That was tried"),
        ("val.tar", 6, "403", "access is refused"),
    ],
)
def test_a_run_stops_with_the_cause_after_a_checkpoint_and_resumes(
    web, given, monkeypatch, ending, count, fault, cause
):
    monkeypatch.setenv("LOGITCACHE_RETRY_SECONDS", "2")
    rarely = ["--set", "val_every=3"]
    cli(*DISTILL, "--val", "val", *rarely, "--output", "here")
    web.fault = after(count, ending, fault)
    stopped = cli(*DISTILL, *given, *rarely, "--output", "there", status=1)
    assert cause in stopped.stderr and f"{web.url}/{ending}" in stopped.stderr
    assert list(Path("there/checkpoints").iterdir())
    web.fault = lambda method, path: None
    web.signature += "2"
    resumed = cli(*DISTILL, *(word.replace(SECRET, f"{SECRET}2") for word in given), *rarely, "--output", "there")
    assert "Resuming" in resumed.stderr and len(log_lines("there", "validation")) == 1
    assert_same_weights("here", "there")
    assert_no_secret(stopped.output, resumed.output)


def test_an_archive_that_changes_stops_the_run_after_a_checkpoint(web, given):
    late = after(400, "data.tar", True)
    web.fault = lambda method, path: os.utime("data.tar") if late(method, path) else None
    stopped = cli(*DISTILL, *given, "--epochs", "15", "--set", "val_every=15", "--output", "run", status=3)
    assert "data.tar has changed" in stopped.stderr
    assert list(Path("run/checkpoints").iterdir())


@pytest.mark.slow
def test_ranks_share_the_spool_and_all_stop_when_one_is_refused(web, given, monkeypatch):
    monkeypatch.setenv("LOGITCACHE_SPOOL_MB", "100")
    environment = {name: value for name, value in os.environ.items() if name.startswith("LOGITCACHE")}
    web.fault = lambda method, path: "expired" if "-e00003-" in path else None
    arguments = [
        *DISTILL,
        *given,
        "--epochs",
        "5",
        "--set",
        "val_every=5",
        "--set",
        "label_weight=0.1",
        "--output",
        "run",
    ]
    prepare = dict.fromkeys(range(2), functools.partial(set_environment, environment))
    for rank in start_ranks(2, *arguments, prepare=prepare):
        assert "signature has expired" in rank.wait(1).stderr
    assert list(Path("run/checkpoints").iterdir())
    whole = [request.path for request in web.log if request.path.endswith((".mdb", ".tar")) and not request.range]
    fetched = [path for path in whole if "-e00003-" not in path]
    assert len(fetched) == len(set(fetched)) == 2 + 4


def set_environment(values):
    os.environ.update(values)


def test_a_reply_that_never_comes_is_asked_for_again(web, monkeypatch):
    monkeypatch.setenv("LOGITCACHE_RETRY_SECONDS", "4")
    web.fault = lambda method, path: None if web.log else "hang"
    assert Url.parse(f"{web.url}/teacher/config.json").read_bytes() == Path("teacher/config.json").read_bytes()
    assert len(web.log) == 2


@pytest.mark.parametrize(("service", "as_date"), [("web", False), ("web", True), ("bucket", False)])
def test_the_pause_that_a_server_asks_for_is_kept(request, monkeypatch, service, as_date):
    monkeypatch.setenv("LOGITCACHE_RETRY_SECONDS", "0.5")  # which is over before the pause is
    place = request.getfixturevalue(service)
    server = getattr(place, "front", place)
    if service == "bucket":
        place.upload("teacher/config.json")
    date = int(time.time()) + 2
    server.retry_after = email.utils.formatdate(date, usegmt=True) if as_date else "1"
    server.fault = lambda method, path: None if server.log else "429"
    assert Url.parse(f"{place.url}/teacher/config.json").read_bytes() == Path("teacher/config.json").read_bytes()
    refused, answered = server.log
    assert answered.time >= (date if as_date else refused.time + 1) - 0.01


def test_that_pause_holds_for_other_requests_too(web, monkeypatch):
    monkeypatch.setattr("logitcache.remote.retries.WARN_AFTER", 0)
    url, later = Url.parse(f"{web.url}/teacher/config.json"), queue.Queue()
    monkeypatch.setattr("logitcache.console.warn", lambda *_, **__: later.put(client.stat(url)))
    web.retry_after = "1"
    web.fault = lambda method, path: None if web.log else "503"
    url.read_bytes()
    later.get_nowait().result()
    assert len(web.log) == 3 and web.log[1].time >= web.log[0].time + 0.99


def test_a_pause_that_is_too_long_names_the_setting_and_one_that_is_garbled_is_ignored(web):
    url = Url.parse(f"{web.url}/teacher/config.json")
    web.fault = lambda method, path: "503" if len(web.log) < 2 else None
    web.retry_after = "3600"
    with pytest.raises(RemoteError, match=r"pause of 3600 s.*LOGITCACHE_RETRY_SECONDS=360 "):
        url.read_bytes()
    web.retry_after = "soon"
    assert url.read_bytes() and len(web.log) == 3


def test_a_listing_loses_only_the_page_that_fails(bucket, monkeypatch):
    import s3fs

    def in_small_pages(system, method, call=s3fs.S3FileSystem._call_s3, **options):
        return call(system, method, MaxKeys=2, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", in_small_pages)
    bucket.upload("val")
    for other in ("val/empty/", "value.txt"):
        bucket.put(other, b"")
    bucket.front.fail_every = 2
    listed = {f"val/{key}": url.stat().size for key, url in Url.parse(f"{bucket.url}/val").files().items()}
    assert listed == {path.as_posix(): path.stat().st_size for path in Path("val").glob("*/*")}
    assert sum(request.fault is None for request in bucket.front.log) == 7


@pytest.mark.parametrize(
    ("query", "sent"), [("sig=a%2Fb%3D%7E%2a&d=x%3B%20y%2C", None), ("name=é b%2F", "name=%C3%A9%20b%2F")]
)
@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_redirect_keeps_its_signature(web, query, sent, is_absolute):
    web.redirects["/moved"] = f"{web.url * is_absolute}/teacher/config%2Ejson?{query}"
    assert Url.parse(f"{web.url}/moved").read_bytes() == Path("teacher/config.json").read_bytes()
    assert (web.log[-1].path, web.log[-1].query) == ("/teacher/config%2Ejson", sent or query)


def test_save_remembers_a_url_without_its_signature(web, given):
    saved = cli("save", "--teacher", "teacher", *given[2:4], "--cache", "new", "--epochs", "1")
    planned = cli("plan", "--teacher", "teacher", *given[2:4])
    assert f"--data {web.url}/data.tar " in planned.json["command"]
    assert "never remembers one" in cli("check", "--cache", "new", status=1).stderr
    web.signature = None
    cli("check", "--cache", "new")
    assert_no_secret(saved.output, planned.output)


def test_no_message_or_traceback_has_a_secret(web, bucket, monkeypatch):
    monkeypatch.setenv("LOGITCACHE_RETRY_SECONDS", "0")
    web.signature = "other"
    signed = f"{web.url}/site?sig={SECRET}"
    closed = f"http://user:{SECRET}@127.0.0.1:{free_port()}/site?sig={SECRET}"
    for url in (signed, closed, f"s3://KEY:a/{SECRET}@bucket/x", f"ftp://u:a@{SECRET}@x/y", f"s3://b/x?sig={SECRET}"):
        with pytest.raises(LogitcacheError) as failure:
            logitcache.Cache(url)
        assert_no_secret("".join(traceback.format_exception(failure.value)))
    config = logitcache.CheckConfig(cache=closed, data=signed)
    assert_no_secret(repr(config), str(config.model_dump()), config.model_dump_json(include={"cache"}))
    assert_no_secret(cli("copy", "--cache", "x", "--cache", signed, "--output", "new", status=1).output)
    assert_no_secret(cli("export", "--model", "teacher", "--output", signed, status=2).output)
    assert_no_secret(cli("eval", "--model", signed, "--data", "val", status=2).output)
    assert_no_secret(cli("inspect", "--set", f"cache=[{signed}", status=2).output)
    bucket.front.fault = lambda method, path: "403"
    refused = cli("inspect", "--cache", f"{bucket.url}/c", status=1).output
    assert "access is refused" in refused and os.environ["AWS_ACCESS_KEY_ID"] not in refused


def test_wandb_gets_no_signature(web, given, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr("sys.argv", ["logitcache", *given])
    cli(*DISTILL, *given, "--epochs", "1", "--set", "trackers=[wandb]", "--output", "run")
    assert list(Path("run/wandb").glob("offline-*/*.wandb"))
    assert_no_secret()
