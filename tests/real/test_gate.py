"""The gate and the gateway's own pages, in Chromium."""

import os
import subprocess

from playwright.sync_api import expect
from visitor import PASSWORD, look_at, sign_in

HELLO = "require('http').createServer((_, reply) => reply.end('hello from the app')).listen(3000, '127.0.0.1')"


def inside(preview, script):
    subprocess.run(["docker", "exec", f"wakegate-{preview.id}", "sh", "-c", script], check=True)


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
    expect(page.frame_locator("iframe").get_by_role("link", name="Open in a new tab")).to_be_visible()

    post = "(action) => document.body.appendChild(Object.assign(document.createElement('form'), "
    post += "{ action, method: 'post' })).submit()"
    page.evaluate(post, victim.url)
    expect(page.get_by_label("Password")).to_be_visible()
    page.goto(victim.url)
    expect(page.get_by_text("window.leaked")).to_be_visible()


def test_a_share_link_opens_once_with_no_password_and_signing_out_ends_it(gateway, browser, page):
    preview = gateway.create(image="rig-vite", command=["node", "-e", HELLO], ports=[3000], preview_access="links")
    link = preview.act("preview-link", path="/deep?a=1", single_use=True)
    page.goto(preview.url)
    look_at(page, "private", "This preview is private")
    for _twice in range(2):
        page.goto(link["url"])
        expect(page.get_by_text("hello from the app")).to_be_visible()
        assert page.url == f"{preview.url}/deep?a=1"

    with browser.new_context(java_script_enabled=False) as context:
        without_scripts = context.new_page()
        without_scripts.goto(link["url"])
        look_at(without_scripts, "link", "Opening the preview")

    page.goto(f"{preview.url}/__wakegate/logout")
    look_at(page, "sign-out", "Sign out of this preview?")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", name="This preview is private")).to_be_visible()
    page.goto(link["url"])
    look_at(page, "dead-link", "This link does not work")


def test_a_page_calls_its_other_port_after_one_sign_in(gateway, browser, page):
    both = f"{HELLO}; {HELLO.replace('3000', '8000')}"
    preview = gateway.create(
        image="rig-vite", command=["node", "-e", both], ports=[3000, 8000], preview_password=PASSWORD
    )
    api = preview.url.replace("-3000.", "-8000.")
    call = "(url) => fetch(url, { method: 'PUT', credentials: 'include', headers: { 'X-Custom': '1' } })"
    call += ".then((answer) => answer.status)"
    page.goto(f"{preview.url}/deep#part")
    sign_in(page)
    expect(page.get_by_text("hello from the app")).to_be_visible()
    assert (page.url, page.evaluate(call, api)) == (f"{preview.url}/deep#part", 200)

    page.goto(f"{preview.url}/__wakegate/logout")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Password")).to_be_visible()
    assert page.goto(api).status == 401

    with browser.new_context(java_script_enabled=False) as context:
        without_scripts = context.new_page()
        without_scripts.goto(preview.url)
        sign_in(without_scripts)
        look_at(without_scripts, "relay", "One moment")
        without_scripts.get_by_role("link", name="Continue").click()
        expect(without_scripts.get_by_text("hello from the app")).to_be_visible()


def test_a_frame_on_an_unlisted_site_offers_a_new_tab_and_spends_no_link(gateway, page, other_site):
    fields = {"preview_password": PASSWORD, "embed_origins": [other_site.origin("ide.test")]}
    preview = gateway.create(image="rig-vite", command=["node", "-e", HELLO], ports=[3000], **fields)
    frame = page.frame_locator("iframe")
    page.goto(other_site.framing("ide.test", preview.url))
    sign_in(frame)
    expect(frame.get_by_text("hello from the app")).to_be_visible()

    page.goto(other_site.framing("stranger.test", preview.act("preview-link", single_use=True)["url"]))
    look_at(page, "new-tab", "This preview is private", page.frames[1])
    with page.expect_popup() as tab:
        frame.get_by_role("link", name="Open in a new tab").click()
    expect(tab.value.get_by_text("hello from the app")).to_be_visible()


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
