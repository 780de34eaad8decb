"""Measures the viewer in Chromium: the probe lab beside scikit-learn, and the first chart's cost.

It needs the tests' environment (`source scripts/set-up`) and a Python that has scikit-learn.
"""

import argparse
import gzip
import json
import os
import re
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from harness import BINARY, ROOT, print_table, spread
from playwright.sync_api import Page, sync_playwright
from sections.probe import L2
from synthetic.activations import write_activations

SHAPE = (2000, 4, 2048)


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def hosting(folder: Path) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=str(folder))) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{host.server_port}/"
        host.shutdown()


def first_chart(page: Page, url: str, site: Path) -> None:
    paths: list[str] = []
    page.on("request", lambda request: paths.append(urlsplit(request.url).path))
    page.goto(f"{url}#page=probes")
    page.locator("figure svg").first.wait_for()
    bodies = [(site / (path[1:] or "index.html")).read_bytes() for path in paths]
    sizes = [sum(map(len, bodies)), sum(len(gzip.compress(body, 6)) for body in bodies)]
    print_table(
        ["Files before the first chart", "Bytes", "With gzip"],
        [[f"{n:,}" for n in (len(paths), *sizes)]],
    )


def probe(page: Page, url: str, folder: Path, python: str, repeats: int) -> None:
    array, meta = folder / "activations.npy", folder / "meta.npz"
    write_activations(array, meta, SHAPE)
    work = json.dumps({"array": str(array), "meta": str(meta), "l2": L2})
    one_thread = os.environ | {f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS")}
    ours, theirs = [], []
    for _ in range(repeats):
        page.goto("about:blank")
        page.goto(f"{url}#page=lab&prefix=1&l2={L2}")
        page.get_by_label("Drop or pick").set_input_files([array, meta])
        page.get_by_label("Site").first.select_option("activations")
        page.get_by_role("button", name="Train", exact=True).click()
        line = page.get_by_text("Trained on").inner_text(timeout=600_000)
        ours.append(float(re.findall(r"([\d.]+) s\.", line)[0]))
        peer = [python, str(ROOT / "benches" / "peers.py"), "scikit-learn", work]
        theirs.append(json.loads(subprocess.check_output(peer, env=one_thread)))
    reading = page.get_by_text("the probe is right for").inner_text()
    print(f"{line} {reading}\nscikit-learn: {theirs[0]}\n")
    seconds = [fit["seconds"] for fit in theirs]
    print_table(
        [f"Probe lab on {list(SHAPE)}, seconds", "scikit-learn on one thread", "Speed"],
        [[spread(ours), spread(seconds), f"{median(seconds) / median(ours):.2f}x"]],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run with probes, such as the demo")
    parser.add_argument("--python", required=True, help="a Python with scikit-learn")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with TemporaryDirectory() as folder, sync_playwright() as playwright:
        site = Path(folder) / "site"
        subprocess.run([BINARY, "export", args.run, "--out", site], check=True)
        browser = playwright.chromium.launch(
            executable_path=os.environ["CHROMIUM"], args=["--disable-background-networking"]
        )
        with hosting(site) as url:
            first_chart(browser.new_page(), url, site)
            probe(browser.new_page(), url, Path(folder), args.python, args.repeats)


if __name__ == "__main__":
    main()
