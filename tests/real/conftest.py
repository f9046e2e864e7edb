import html
import os
import shutil
import subprocess
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from rig.gateway import serve

expect.set_options(timeout=60_000)


@pytest.fixture(scope="session")
def gateway(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("gateway")) as gateway:
        yield gateway


@pytest.fixture(scope="session")
def browser(gateway, tmp_path_factory):
    """Trusts the local CA as a user would, so certificate errors still count."""
    home = tmp_path_factory.mktemp("home")
    store = home / ".pki/nssdb"
    store.mkdir(parents=True)
    certutil = ["certutil", "-d", f"sql:{store}"]
    subprocess.run([*certutil, "-N", "--empty-password"], check=True)
    subprocess.run([*certutil, "-A", "-n", "wakegate", "-t", "C,,", "-i", gateway.ca], check=True)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=[
                "--host-resolver-rules=MAP *.test 127.0.0.1",
                "--no-proxy-server",
                "--test-third-party-cookie-phaseout",
            ],
            env={**os.environ, "HOME": str(home)},
        )
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    context = browser.new_context()
    page = context.new_page()
    # pytest shows these when a test fails.
    page.on("console", lambda message: print("console:", message.text))
    page.on("response", lambda response: response.status >= 500 and print(response.status, response.url))
    yield page
    context.close()


class Frames(BaseHTTPRequestHandler):
    def do_GET(self):
        source = html.escape(urllib.parse.unquote(self.path.removeprefix("/?")))
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(
            f'<iframe src="{source}" style="position:fixed;inset:0;width:100%;height:100%;border:0">'.encode()
        )


class OtherSite(ThreadingHTTPServer):
    """Under any name, a page that shows a URL in a frame."""

    def origin(self, name):
        return f"http://{name}:{self.server_port}"

    def framing(self, name, url):
        return f"{self.origin(name)}/?{urllib.parse.quote(url)}"


@pytest.fixture
def other_site():
    with OtherSite(("127.0.0.1", 0), Frames) as site:
        threading.Thread(target=site.serve_forever).start()
        yield site
        site.shutdown()
