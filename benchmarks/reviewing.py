"""How fast `review` answers in a real browser, by the wall clock: python benchmarks/reviewing.py CACHE

CACHE is a plain one of unlabelled photos that lie in their classes' folders. It needs Playwright and Chromium.
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

from playwright.sync_api import sync_playwright

EARLIER, TIMED = 200, 20  # labels
NEXT_PHOTO = """async () => {
  const image = document.getElementById("current"), before = image.src, started = performance.now();
  document.getElementById("grid").dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", bubbles: true }));
  while (image.src === before) await new Promise((done) => setTimeout(done, 1));
  await image.decode();
  return performance.now() - started;
}"""


def main(cache: str, labels: Path) -> None:
    command = [sys.executable, "-m", "logitcache", "review", "--cache", cache, "--labels", labels, "--no-browser"]
    with (
        subprocess.Popen([*command, "--port", "0"], stdout=subprocess.PIPE, text=True) as server,
        sync_playwright() as driver,
    ):
        assert server.stdout
        address = server.stdout.readline().strip()

        def ask(path: str, body: Any = None) -> Any:
            data, headers = None if body is None else json.dumps(body).encode(), {"Content-Type": "application/json"}
            return json.load(urllib.request.urlopen(urllib.request.Request(f"{address}api/{path}", data, headers)))

        def wait_while(key: str) -> None:
            while ask("state")[key]:
                time.sleep(0.05)

        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        started = time.perf_counter()
        page.goto(address)
        page.wait_for_selector("figure.current")
        page.evaluate("Promise.all([...document.querySelectorAll('figure img')].slice(0, 20).map((i) => i.decode()))")
        print(f"{ask('state')['photos']:,} photos. The first screen: {time.perf_counter() - started:.2f} s")
        while ask("state")["views"]["labelled"] < EARLIER:
            photos = ask("photos?count=25")["photos"]
            ask("marks", {each["id"]: [Path(each["key"]).parent.name, "reviewed"] for each in photos})
            wait_while("fitting")
        wait_while("testing")
        page.reload()
        page.wait_for_selector("figure.current")
        shown, fitted = [], []
        for _ in range(TIMED):
            started = time.perf_counter()
            shown.append(page.evaluate(NEXT_PHOTO) / 1000)
            wait_while("fitting")
            fitted.append(time.perf_counter() - started)
        for title, seconds in {
            "saved, and the next photo shown": shown,
            "fitted, and the order updated": fitted,
        }.items():
            print(f"{title}: median {statistics.median(seconds):.3f} s, at most {max(seconds):.3f} s")
        ask("finish", {})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        main(sys.argv[1], Path(work, "labels.csv"))
