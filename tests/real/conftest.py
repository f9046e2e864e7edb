import os
import shutil
import subprocess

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
            args=["--host-resolver-rules=MAP *.preview.test 127.0.0.1", "--no-proxy-server"],
            env={**os.environ, "HOME": str(home)},
        )
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    context = browser.new_context()
    yield context.new_page()
    context.close()
