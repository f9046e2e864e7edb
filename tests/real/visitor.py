"""What the browser tests do as a visitor."""

import os
from pathlib import Path

from playwright.sync_api import expect

PASSWORD = "correct horse"


def sign_in(page, password=PASSWORD):
    page.get_by_label("Password").fill(password)
    page.get_by_role("button", name="Open preview").click()


def look_at(page, name, heading, frame=None):
    """Checks that the page fits a phone and a desktop, in light and dark."""
    frame = frame or page.main_frame
    expect(frame.get_by_role("heading", name=heading)).to_be_visible()
    backgrounds = set()
    for width, height in [(360, 640), (1280, 720)]:
        for scheme in ["light", "dark"]:
            page.set_viewport_size({"width": width, "height": height})
            page.emulate_media(color_scheme=scheme)
            assert frame.evaluate("document.documentElement.scrollWidth") <= width
            backgrounds.add(frame.evaluate("getComputedStyle(document.body).backgroundColor"))
            if folder := os.environ.get("SCREENSHOTS"):
                page.screenshot(path=Path(folder) / f"{name}-{width}-{scheme}.png")
    assert len(backgrounds) == 2
