import os
import random
import shutil
import signal

import numpy as np
import pytest
import torch
from hypothesis import settings

# With no GPU, the kernels run in Triton's interpreter. It is chosen when Triton is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# A shell makes its background jobs ignore SIGINT, and the commands that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def seed_everything():
    """Or a random model would depend on which tests its process has run before."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup():
    seed_everything()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    seed_everything()


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """Tests run side by side, and bit-equal weights need equal thread counts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)
        yield


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOGITCACHE_SPOOL", str(tmp_path_factory.mktemp("spool")))
        yield


@pytest.fixture(scope="session")
def template(tmp_path_factory, one_thread, cpu_unless_asked):
    """37 images in three classes, a teacher that tells them apart, and a cache of five epochs of logits."""
    from support import CLASSES, make_images, make_teacher

    import logitcache

    root = tmp_path_factory.mktemp("template")
    make_images(root / "data", 37)
    make_images(root / "val", 12, seed=1)
    make_teacher(root / "teacher", CLASSES, trained=True)
    places = {"teacher": root / "teacher", "data": root / "data", "cache": root / "cache"}
    logitcache.save(logitcache.SaveConfig(**places, epochs=5, topk=2, embeddings=None))
    return root.rename(root.with_name("moved"))  # so that copies cannot fall back on its data


@pytest.fixture
def project(template, tmp_path, monkeypatch):
    """A copy of the template, as the working folder."""
    shutil.copytree(template, tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.fixture
def empty(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session", autouse=True)
def cpu_unless_asked():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("logitcache.runtime.devices.best_device", lambda: "cpu")
        yield
