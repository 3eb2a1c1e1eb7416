"""The services that no test server speaks. Each has a stand-in within this process, so nothing can connect anywhere."""

import contextlib
import hashlib
import re
import sys
import tarfile
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import huggingface_hub
import pytest
from support import assert_same_cache, cli

from logitcache.data import discovery
from logitcache.errors import CacheError
from logitcache.remote import client
from logitcache.remote.url import Url

REPOSITORY = "hf://datasets/us/pets"


@pytest.fixture(autouse=True)
def own_clients(monkeypatch):
    """The stand-ins must not outlive a test."""
    monkeypatch.setattr(client, "_servers", {})


@pytest.mark.parametrize(("scheme", "module"), [("s3", "s3fs"), ("gs", "gcsfs"), ("az", "adlfs")])
def test_a_missing_back_end_names_its_extra(empty, monkeypatch, scheme, module):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"logitcache.remote.{scheme}", raising=False)
    assert f"'.[{scheme}]'" in cli("inspect", "--cache", f"{scheme}://bucket/cache", status=2).stderr


def test_google_is_reached_without_grpc_and_a_bucket_is_found_by_listing(monkeypatch):
    gcsfs = pytest.importorskip("gcsfs")
    system = Mock(_call=AsyncMock(side_effect=[None, FileNotFoundError]))
    monkeypatch.setattr(gcsfs.core, "GCSFileSystem", lambda **options: system)
    monkeypatch.setattr(gcsfs, "GCSFileSystem", Mock(side_effect=ValueError("the class that uses gRPC")))
    assert Url.parse("gs://photos").is_dir()
    system._call.assert_awaited_once_with("GET", "b/{}/o", "photos", maxResults=1)
    assert not Url.parse("gs://absent").exists()


def test_a_containers_signature_is_enough(monkeypatch):
    adlfs = pytest.importorskip("adlfs")
    from azure.core.exceptions import ResourceNotFoundError
    from azure.storage.blob import BlobProperties

    containers = {"photos": ["cat/1.jpg"], "empty": []}

    def container_client(container):
        async def list_blobs(**options):
            if container not in containers:
                raise ResourceNotFoundError
            for name in containers[container]:
                blob = BlobProperties(name=name)
                blob.container, blob.size = container, 5
                yield blob

        refused = AsyncMock(side_effect=PermissionError)
        return contextlib.nullcontext(Mock(list_blobs=list_blobs, get_container_properties=refused))

    def without_connection(system, sas_token):
        assert sas_token == "sr=c&sp=rl"
        service = Mock(get_container_client=container_client)
        vars(system).update(service_client=service, dircache={}, version_aware=False, _intrans=False)

    monkeypatch.setattr(adlfs.AzureBlobFileSystem, "__init__", without_connection)
    for name, blobs in containers.items():
        url = Url.parse(f"az://{name}?sr=c&sp=rl")
        assert url.is_dir() and list(url.files()) == blobs
    assert not Url.parse("az://absent?sr=c&sp=rl").exists()


class Hub:
    """Stands for the connections of huggingface_hub, and serves the working folder as one repository."""

    def __init__(self, httpx):
        self.reply = httpx.Response
        self.api_calls = 0

    def answer(self, request):
        path = request.url.path
        self.api_calls += path.startswith("/api/")
        if re.fullmatch(r"/api/datasets/us/pets(/revision/main)?", path):
            return self.reply(200, json={"id": "us/pets"})
        kind, name = re.search(r"/us/pets/(tree|resolve)/main/?(.*)", path).groups()
        place = Path(name)
        if not (place.is_dir() if kind == "tree" else place.is_file()):
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        if kind == "tree":
            below = place.rglob("*") if request.url.params["recursive"] == "true" else place.iterdir()
            return self.reply(200, json=list(map(self.entry, below)))
        entry, data = self.entry(place), place.read_bytes()
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", "")):
            return self.reply(206, content=data[int(span[1]) : int(span[2]) + 1])
        return self.reply(200, content=data, headers={"ETag": entry.get("lfs", entry)["oid"]})

    def entry(self, path):
        data = path.read_bytes() if path.is_file() else b""
        kind = "file" if path.is_file() else "directory"
        entry = {"type": kind, "path": path.as_posix(), "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        if path.suffix == ".tar":
            entry["lfs"] = {"size": len(data), "oid": hashlib.sha256(data).hexdigest(), "pointerSize": 130}
        return entry


@pytest.fixture
def hub(project, monkeypatch):
    def upload_file(api, path_or_fileobj, path_in_repo, **options):
        Path(path_in_repo).parent.mkdir(parents=True, exist_ok=True)
        Path(path_in_repo).write_bytes(Path(path_or_fileobj).read_bytes())

    httpx = sys.modules[type(huggingface_hub.get_session()).__module__]  # which one depends on the version
    hub = Hub(httpx)
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda transport, request: hub.answer(request))
    monkeypatch.setattr(huggingface_hub.HfApi, "upload_file", upload_file)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("logitcache.remote.hf.KEEP_SECONDS", 3600)
    monkeypatch.setenv("HF_TOKEN", "hf_madeup")
    return hub


def test_a_cache_goes_to_the_hub_and_is_read_there(hub):
    cli("copy", "--output", f"{REPOSITORY}@main/published")
    assert_same_cache("cache", f"{REPOSITORY}@main/published", pixels=False, atol=0)


@pytest.mark.parametrize("spool_mb", ["100", "0.02"])
def test_shards_on_the_hub_share_one_listing(hub, monkeypatch, spool_mb):
    monkeypatch.setenv("LOGITCACHE_SPOOL_MB", spool_mb)
    images = sorted(Path("val").glob("*/*"))
    for number, path in enumerate(images):
        with tarfile.open(f"{number}.tar", "w") as archive:
            archive.add(path)
    listings = discovery.find(Url.parse(f"{REPOSITORY}/{{0..11}}.tar")).listings
    read = [data for each in listings for data in each.root.read(each.keys, each.spans)]
    assert sorted(read) == sorted(map(Path.read_bytes, images)) and hub.api_calls == 2


def test_a_worker_reads_from_the_hub_without_listing(hub):
    images = sorted(Path("val").glob("*/*"))
    for span in (None, (2, 9)):
        reads = [client.read(Url.parse(f"{REPOSITORY}/{path}"), span) for path in images]
        assert [read.result() for read in reads] == [path.read_bytes()[slice(*span or [None])] for path in images]
    with pytest.raises(FileNotFoundError):
        Url.parse(f"{REPOSITORY}/val/gone.jpg").read_bytes()
    assert hub.api_calls == 1


@pytest.mark.parametrize("name", ["labels.csv", "large.tar"])
def test_the_kept_listing_hides_no_change(hub, monkeypatch, name):
    url, new = (Url.parse(f"{REPOSITORY}/{each}") for each in (name, "new.txt"))
    Path(name).write_text("one")
    opened = url.with_info(url.stat())
    Path(name).write_text("two")
    with pytest.raises(CacheError, match="has changed"):
        client.download(opened, Path("copy"))
    Path("new.txt").write_text("first")
    new.write_bytes(b"second", overwrite=False)
    assert new.read_bytes() == b"first"
    Path("new.txt").unlink()
    monkeypatch.setattr("logitcache.remote.hf.KEEP_SECONDS", 0)
    assert not new.exists()
