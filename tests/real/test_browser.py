"""Real apps and the gateway's own pages, in Chromium."""

import os
import subprocess
from pathlib import Path

from playwright.sync_api import expect

PASSWORD = "correct horse"
HELLO = "require('http').createServer((_, reply) => reply.end('hello from the app')).listen(3000, '127.0.0.1')"


def sign_in(page, password=PASSWORD):
    page.get_by_label("Password").fill(password)
    page.get_by_role("button", name="Open preview").click()


def inside(preview, script):
    subprocess.run(["docker", "exec", f"wakegate-{preview.id}", "sh", "-c", script], check=True)


def look_at(page, name, heading):
    """Checks that the page fits a phone and a desktop, in light and dark."""
    expect(page.get_by_role("heading", name=heading)).to_be_visible()
    backgrounds = set()
    for width, height in [(360, 640), (1280, 720)]:
        for scheme in ["light", "dark"]:
            page.set_viewport_size({"width": width, "height": height})
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            if folder := os.environ.get("SCREENSHOTS"):
                page.screenshot(path=Path(folder) / f"{name}-{width}-{scheme}.png")
    assert len(backgrounds) == 2


def test_a_stock_vite_app_hot_reloads_and_comes_back_from_both_depths(gateway, page):
    preview = gateway.create(image="rig-vite", command="npm run dev", ports=[5173], preview_password=PASSWORD)
    counter = page.get_by_role("button", name="count is")

    def hot_reload(text):
        clicked = counter.inner_text()
        inside(preview, f"sed -i 's|<h1>.*</h1>|<h1>{text}</h1>|' /workspace/src/App.jsx")
        expect(page.get_by_role("heading", name=text)).to_be_visible()
        assert counter.inner_text() == clicked, "a full reload would have lost the count"

    def load(navigate):
        with page.expect_console_message(lambda message: "[vite] connected" in message.text, timeout=60_000):
            navigate()
        counter.click()
        expect(counter).to_contain_text("1")

    assert page.goto(f"{preview.url}/?from=link#part").status == 401
    load(lambda: sign_in(page))
    assert page.url == f"{preview.url}/?from=link#part"
    hot_reload("First edit")

    preview.act("sleep", depth="frozen")
    assert (preview.show()["depth"], preview.show()["wakes"]) == ("frozen", 0)
    load(page.reload)
    hot_reload("After the freeze")

    # The open tab probes for its dev server, and is refused without a wake.
    with page.expect_console_message(lambda message: "server connection lost" in message.text):
        preview.act("sleep", depth="stopped")
    assert (preview.show()["depth"], preview.show()["wakes"]) == ("stopped", 1)
    load(page.reload)
    expect(page.get_by_role("heading", name="After the freeze")).to_be_visible()
    hot_reload("After the stop")
    assert preview.show()["wakes"] == 2


def test_a_visitor_is_led_through_every_page_with_nothing_fetched_from_elsewhere(gateway, page):
    command = f'until [ -e go ]; do sleep 0.05; done; [ -s go ] || exit 3; exec node -e "{HELLO}"'
    preview = gateway.create(image="rig-vite", command=command, ports=[3000], preview_password=PASSWORD)
    fetched, complaints = [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    page.goto(preview.url)
    look_at(page, "sign-in", "This preview needs a password")
    expect(page.get_by_label("Password")).to_be_focused()
    sign_in(page, "incorrect horse")
    expect(page.get_by_role("alert")).to_have_text("That password is not right.")
    look_at(page, "wrong-password", "This preview needs a password")

    sign_in(page)
    look_at(page, "waking", "Waking up")
    inside(preview, "echo yes > /workspace/go")
    expect(page.get_by_text("hello from the app")).to_be_visible()

    inside(preview, ": > /workspace/go")
    preview.act("stop")
    assert page.reload().status == 409
    look_at(page, "suspended", "This preview is suspended")
    preview.act("resume")
    page.get_by_role("button", name="Try again").click()
    look_at(page, "not-answering", "The app is not answering")
    expect(page.get_by_text("exited with code 3")).to_be_visible()

    preview.act("destroy")
    assert page.reload().status == 404
    look_at(page, "not-found", "No preview here")
    assert all(url.startswith(preview.url) for url in fetched)
    assert not [text for text in complaints if "Content Security Policy" in text]


def test_a_sibling_preview_cannot_use_the_visitors_sign_in(gateway, page):
    script = "require('http').createServer((_, reply) => reply.end('window.leaked = true')).listen(3000)"
    victim = gateway.create(image="rig-vite", command=["node", "-e", script], ports=[3000], preview_password=PASSWORD)
    sibling = gateway.create(image="rig-vite", command=["node", "-e", HELLO], ports=[3000])
    page.goto(victim.url)
    sign_in(page)
    expect(page.get_by_text("window.leaked")).to_be_visible()

    page.goto(sibling.url)
    expect(page.get_by_text("hello from the app")).to_be_visible()
    add = "([tag, src]) => new Promise((onload) => document.body.append(Object.assign(document.createElement(tag), "
    add += "{ src, onload, onerror: onload })))"
    page.evaluate(add, ["script", victim.url])
    assert page.evaluate("window.leaked") is None
    page.evaluate(add, ["iframe", victim.url])
    expect(page.frame_locator("iframe").get_by_label("Password")).to_be_visible()

    post = "(action) => document.body.appendChild(Object.assign(document.createElement('form'), "
    post += "{ action, method: 'post' })).submit()"
    page.evaluate(post, victim.url)
    expect(page.get_by_label("Password")).to_be_visible()
    page.goto(victim.url)
    expect(page.get_by_text("window.leaked")).to_be_visible()


def test_the_demos_plain_link_needs_no_trust_and_shows_its_wake(page):
    with subprocess.Popen([os.environ["RIG_WAKEGATE"], "demo"], stdout=subprocess.PIPE, text=True) as demo:
        try:

            def printed(start):
                return next(line.split()[1] for line in demo.stdout if line.strip().startswith(start))

            page.goto(printed("Plain"))
            sign_in(page, printed("Password"))
            expect(page.get_by_text("This is visit 1.")).to_be_visible()
            printed("asleep")
            page.get_by_role("link", name="load this page again").click()
            expect(page.get_by_text("This is visit 2.")).to_be_visible()
            expect(page.get_by_text("The app was asleep.")).to_be_visible()
            look_at(page, "demo", "You are through the gate")
        finally:
            demo.terminate()
