"""`distill` from a slow web server, against the same files on disk: python benchmarks/remote.py IMAGES TEACHER

IMAGES is a folder of class folders. It is packed into tar shards, and a cache is saved for it. A server in a process of
its own adds a delay to each request, and the spool is bounded to a quarter of the shards. Local and remote runs take
turns. Each remote one starts with an empty spool, and is timed from the call to the result.
"""

import argparse
import asyncio
import itertools
import json
import logging
import multiprocessing
import os
import shutil
import socket
import statistics
import tarfile
import tempfile
import time
from pathlib import Path

SHARDS = 8


def serve(listener, folder, delay, fail_every, requests):
    from aiohttp import web

    @web.middleware
    async def slowly(request, handler):
        requests.value += 1
        fails = fail_every and requests.value % fail_every == 0
        await asyncio.sleep(delay)
        return web.Response(status=503) if fails else await handler(request)

    application = web.Application(middlewares=[slowly])
    application.router.add_static("/", folder)
    web.run_app(application, sock=listener, print=None, access_log=None)


def pack(images, work, most):
    """Returns the shards' bytes."""
    by_class = [sorted(folder.iterdir()) for folder in sorted(images.iterdir()) if folder.is_dir()]
    paths = [path for row in itertools.zip_longest(*by_class) for path in row if path][:most]
    for number in range(SHARDS):
        with tarfile.open(work / f"train-{number:03}.tar", "w", format=tarfile.GNU_FORMAT) as archive:
            for path in paths[number::SHARDS]:
                archive.add(path.resolve(), path.relative_to(images))
    return sum(path.stat().st_size for path in work.glob("*.tar"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("teacher")
    parser.add_argument("--most", type=int, help="use only so many images")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--delay-ms", type=float, default=50)
    parser.add_argument("--fail-every", type=int, default=0, help="answer every Nth request with 503")
    parser.add_argument("--save", type=json.loads, default={}, help="more keys for save, as JSON")
    parser.add_argument("--distill", type=json.loads, nargs="+", default=[{}], help="keys for distill: one row each")
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch, socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        work, requests = Path(scratch), multiprocessing.RawValue("q", 0)
        arguments = (listener, work, given.delay_ms / 1000, given.fail_every, requests)
        multiprocessing.Process(target=serve, args=arguments, daemon=True).start()
        size = pack(given.images, work, given.most)
        os.environ.update(LOGITCACHE_SPOOL=str(work / "spool"), LOGITCACHE_SPOOL_MB=str(size / 4e6))
        measure(given, work, f"http://127.0.0.1:{listener.getsockname()[1]}", requests, size)


def measure(given, work, url, requests, size):
    import fixed

    import logitcache

    logging.getLogger("logitcache").setLevel(logging.ERROR)
    pattern = f"train-{{000..{SHARDS - 1:03}}}.tar"
    settings = {"epochs": given.epochs, **given.save}
    saved = logitcache.save(
        fixed.SaveConfig(teacher=given.teacher, data=work / pattern, cache=work / "saved", **settings)
    )
    logitcache.copy(logitcache.CopyConfig(cache=work / "saved", output=work / "cache"))
    print(f"{saved.samples:,} images in {size / 1e6:.1f} MB, {given.epochs} epochs, {given.delay_ms:g} ms", flush=True)

    def run(place, keys):
        """Returns its seconds, its CPU seconds and its weights."""
        for name in ("spool", "run"):
            shutil.rmtree(work / name, ignore_errors=True)
        keys = {"student": "resnet10t", "epochs": given.epochs, **keys}
        config = fixed.DistillConfig(cache=f"{place}/cache", data=f"{place}/{pattern}", output=work / "run", **keys)
        started, used = time.perf_counter(), sum(os.times()[:4])
        logitcache.distill(config)
        seconds, used = time.perf_counter() - started, sum(os.times()[:4]) - used
        return seconds, used, (work / "run/model/model.safetensors").read_bytes()

    run(url, given.distill[0] | {"epochs": 1})  # imports, and the first use of each kernel
    for keys in given.distill:
        print(json.dumps(keys), flush=True)
        ratios = []
        for pair in range(given.pairs):
            requests.value = 0
            results = {place: run(place, keys) for place in (work, url)[:: -1 if pair % 2 else 1]}
            (here, used_here, weights), (there, used_there, other_weights) = results[work], results[url]
            ratios.append(here / there)
            print(
                f"  local {here:.1f} s ({used_here:.1f} CPU), remote {there:.1f} s ({used_there:.1f} CPU), "
                f"{requests.value:,} requests, {'same' if weights == other_weights else 'OTHER'} weights",
                flush=True,
            )
        print(
            f"  keeps {statistics.median(ratios):.0%} of its speed ({min(ratios):.0%} to {max(ratios):.0%})", flush=True
        )


if __name__ == "__main__":
    main()
