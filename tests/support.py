"""Images, models and ways to run the command line, shared by the tests."""

import functools
import json
import multiprocessing
import os
import signal
import socket
import time
from pathlib import Path

import numpy as np
import timm
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import load_file
from timm.models._hub import save_for_hf

import logitcache
from logitcache.cli import main

# What `save` did by default up to release 0.2.
AS_RELEASED = ["--set", "augment=strong", "--set", "embeddings=null"]
CLASSES = ["blue", "green", "red"]
TINY = {"channels": [8, 8, 16, 16], "stem_width": 8}
STUDENT = ["--set", f"model_kwargs={json.dumps(TINY)}", "--img-size", "32", "-b", "8"]


def picture(generator, channel, height=80, width=96):
    """Smooth blobs in which one colour prevails."""
    coarse = generator.integers(0, 130, (6, 6, 3))
    coarse[..., channel] += 120
    return Image.fromarray(coarse.astype(np.uint8)).resize((width, height), Image.Resampling.BICUBIC)


def make_images(root, count, seed=0, classes=CLASSES):
    generator = np.random.default_rng(seed)
    for n in range(count):
        folder = Path(root, classes[n % len(classes)])
        folder.mkdir(parents=True, exist_ok=True)
        image = picture(generator, 2 - n % len(classes) % 3, *generator.integers(70, 120, 2))
        image.save(folder / f"{seed}-{n}.{'png' if n % 5 == 0 else 'jpg'}")


def make_teacher(folder, classes, *, trained=False, seed=0, size=32, sharpness=1.0, mean=(0.4, 0.5, 0.6)):
    """A real timm model in timm's folder format. `classes` is a list of names or a count."""
    torch.manual_seed(seed)
    count = classes if isinstance(classes, int) else len(classes)
    arguments = {**TINY, "in_chans": len(mean)}
    model = timm.create_model("resnet10t", num_classes=count, zero_init_last=False, **arguments)
    generator, std = np.random.default_rng(99), (0.25,) * len(mean)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(70 if trained else 25):  # the last steps only settle BatchNorm's statistics
        images = np.stack([picture(generator, 2 - n % 3, size, size) for n in range(24)])
        inputs = torch.tensor(images).permute(0, 3, 1, 2)[:, : len(mean)] / 255
        logits = model((inputs - torch.tensor(mean)[:, None, None]) / 0.25)
        if trained and step < 45:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, torch.arange(24) % 3, label_smoothing=0.1).backward()
            optimizer.step()
    model.fc.weight.data *= sharpness
    model.pretrained_cfg = {**model.pretrained_cfg, "input_size": (len(mean), size, size), "mean": mean, "std": std}
    model.pretrained_cfg["num_classes"] = count
    names = {} if isinstance(classes, int) else {"label_names": classes}
    save_for_hf(model, folder, names, model_args=arguments, safe_serialization=True)
    return model.eval()


def make_transformer(folder, width):
    arguments = {"img_size": 32, "patch_size": 8, "embed_dim": width, "depth": 2}
    model = timm.create_model("test_vit", num_classes=len(CLASSES), **arguments)
    model.pretrained_cfg = {**model.pretrained_cfg, "input_size": (3, 32, 32), "num_classes": len(CLASSES)}
    save_for_hf(model, folder, {"label_names": CLASSES}, model_args=arguments, safe_serialization=True)


def plain_timm(folder, images):
    """Probabilities from timm alone."""
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    mean, std = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
    with torch.no_grad():
        return model((images / 255 - mean) / std).softmax(1)


def cli(*arguments, status=0):
    """Runs a command in this process. The result has `.json` and `.stderr`."""
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    result.json = json.loads(result.stdout) if result.stdout else None
    return result


def kinds(*arguments):
    """The kinds of problem that a failing `check` finds, each with its message."""
    return {problem["kind"]: problem["message"] for problem in cli("check", *arguments, status=3).json["problems"]}


def views(cache, epoch, **options):
    """An epoch's images and targets in the order of the keys."""
    batches = list((cache if isinstance(cache, logitcache.Cache) else logitcache.Cache(cache)).loader(epoch, **options))
    order = torch.cat([batch.samples for batch in batches]).argsort()
    return torch.cat([b.images for b in batches])[order], torch.cat([b.soft_targets() for b in batches])[order]


def assert_same_cache(a, b, pixels=True, atol=1e-3):
    a, b = logitcache.Cache(a), logitcache.Cache(b)
    assert a.complete_epochs == b.complete_epochs != []
    for epoch in a.complete_epochs:
        np.testing.assert_array_equal(a.records(epoch).seeds, b.records(epoch).seeds)
        np.testing.assert_allclose(a.records(epoch).probs, b.records(epoch).probs, atol=atol)
    if pixels:
        assert torch.equal(views(a, a.complete_epochs[-1])[0], views(b, a.complete_epochs[-1])[0])


def assert_same_weights(a, b, tolerance=0.0):
    a, b = (load_file(Path(run, "model", "model.safetensors")) for run in (a, b))
    torch.testing.assert_close(a, b, atol=tolerance, rtol=0)


def log_lines(run, event="train"):
    lines = [json.loads(line) for line in Path(run, "log.jsonl").read_text().splitlines()]
    return [line for line in lines if line["event"] == event]


def flip_bit(path, place=None):
    data = bytearray(Path(path).read_bytes())
    data[len(data) // 2 if place is None else place] ^= 4
    Path(path).write_bytes(data)


def _run(arguments, folder, environment, prepare):
    os.chdir(folder)
    os.setsid()
    os.environ.clear()  # the server's is that of the test that started it
    os.environ.update(environment, CUDA_VISIBLE_DEVICES="")
    multiprocessing.set_start_method(None, force=True)
    for stream, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{os.getpid()}.{name}", os.O_WRONLY | os.O_CREAT), stream)
    if prepare:
        prepare()
    main([*map(str, arguments), "--json"])


class Command:
    """A command in a real process of its own, started from a server that has imported torch already."""

    def __init__(self, *arguments, prepare=None, **environment):
        context = multiprocessing.get_context("forkserver")
        stages = [f"logitcache.stages.{name}" for name in ("check", "distill", "train", "evaluate")]
        context.set_forkserver_preload(stages)
        self.process = context.Process(target=_run, args=(arguments, os.getcwd(), os.environ | environment, prepare))
        self.process.start()
        self.pid = self.process.pid

    def wait(self, status=0):
        self.process.join(120)
        if self.process.is_alive():
            os.killpg(self.pid, signal.SIGKILL)
        self.stdout, self.stderr = (Path(f"{self.pid}.{name}").read_text() for name in ("out", "err"))
        assert self.process.exitcode == status, self.stderr
        assert "Traceback" not in self.stderr
        self.json = json.loads(self.stdout) if self.stdout else None
        return self

    def until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert self.process.is_alive() and time.monotonic() < deadline, Path(f"{self.pid}.err").read_text()
            time.sleep(0.005)
        return self


def strike(owner, name, call, number=signal.SIGKILL, group=False):
    """In the command's process: the signal arrives at the start of that call of the function."""
    original, calls = getattr(owner, name), [0]

    def counted(*arguments, **keywords):
        calls[0] += 1
        if calls[0] == call:
            (os.killpg if group else os.kill)(os.getpid(), number)
        return original(*arguments, **keywords)

    setattr(owner, name, counted)


def strike_os(name, call):
    strike(os, name, call)


def at(*arguments, **keywords):
    return functools.partial(strike, *arguments, **keywords)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def start_ranks(size, *arguments, prepare=None):
    """`prepare` is by rank."""
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [Command(*arguments, prepare=(prepare or {}).get(rank), RANK=str(rank), **shared) for rank in range(size)]


def on_ranks(size, *arguments, status=0):
    first, *others = [command.wait(status) for command in start_ranks(size, *arguments)]
    assert not any(other.stdout or "epoch" in other.stderr for other in others), others[0].stderr
    return first


def distill(output, student="resnet10t", **settings):
    defaults = {"model_kwargs": TINY if student == "resnet10t" else {}, "img_size": 32, "batch_size": 8, "epochs": 2}
    defaults["pretrained"] = False
    return logitcache.distill(logitcache.DistillConfig(student=student, output=output, **defaults | settings))


def everything_in(folder):
    """Every path below the folder, with the bytes of each file."""
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}
