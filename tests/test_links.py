"""Whatever a link holds, the viewer shows a page, and a reload shows the same one."""

import random
import re
from pathlib import Path
from urllib.parse import urlencode

from playwright.sync_api import expect

SOURCES = (Path(__file__).parent.parent / "frontend" / "src").rglob("*.rs")
KEY = r'(?:watch|parsed|value)(?:::<\w+>)?\("(\w+)"\)|(?:select|choice|checkbox|slider|input)\(\s*"[^"]+",\s*"(\w+)"'
# Those that name another run, or start minutes of training, are left alone.
KEYS = sorted(
    {a or b for source in SOURCES for a, b in re.findall(KEY, source.read_text())}
    - {"page", "run", "beside", "train"}
)
PAGES = ["overview", "evals", "probes", "lens", "steering", "detection", "dynamics", "storage"]
VALUES = ["0", "1", "3", "999999", "-1", "0.5", "NaN", "1e99", "9" * 30, "é&=#%", "<b>", "resid.14"]


def shown(page):
    expect(page.locator("h1")).to_be_visible()
    page.wait_for_load_state("networkidle")
    expect(page.get_by_text("Loading")).to_have_count(0)
    return page.locator("main").inner_text()


def test_any_link_shows_a_page_that_a_reload_restores(page, demo):
    assert len(KEYS) > 25
    draw, (_, url) = random.Random(0), demo
    for name in PAGES * 2:
        settings = {key: draw.choice(VALUES) for key in draw.sample(KEYS, len(KEYS) * 2 // 3)}
        page.goto("about:blank")
        page.goto(f"{url}#{urlencode(settings | {'page': name})}")
        before = shown(page)
        page.reload()
        assert shown(page) == before, settings
