import pytest


@pytest.fixture(autouse=True)
def spool(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGITCACHE_SPOOL", str(tmp_path / "spool"))
    return tmp_path / "spool"
