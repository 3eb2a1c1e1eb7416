import uuid

import pytest
from servers import Bucket, WebServer, s3_environment, s3_server


@pytest.fixture(autouse=True)
def spool(tmp_path, monkeypatch):
    """Until a test starts a bucket, the S3 client is aimed at a server of ours that has nothing."""
    nowhere = WebServer(tmp_path / "nothing")
    for name, value in s3_environment(nowhere.url).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("LOGITCACHE_SPOOL", str(tmp_path / "spool"))
    yield tmp_path / "spool"
    nowhere.close()


@pytest.fixture
def web(project):
    """Serves the working folder."""
    pytest.importorskip("aiohttp")
    server = WebServer(project)
    yield server
    server.close()


@pytest.fixture(scope="session")
def s3_port():
    pytest.importorskip("moto")
    pytest.importorskip("s3fs")
    with s3_server() as port:
        yield port


@pytest.fixture
def bucket(s3_port, project, spool, monkeypatch):
    import boto3

    front = WebServer(upstream=s3_port)
    for name, value in s3_environment(front.url).items():
        monkeypatch.setenv(name, value)
    client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{s3_port}")
    yield Bucket(client, f"b{uuid.uuid4().hex[:12]}", front)
    front.close()
