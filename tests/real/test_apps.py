"""Stock apps behind a password, with no setting for the gateway's sake. Each is used awake, then frozen, then stopped.

HOST_HEADER=public or localhost shows what each app makes of a fixed rule; docs/proxy.md has the outcome.
"""

import os
import re
import shutil
import subprocess
import urllib.parse
from pathlib import Path

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from playwright.sync_api import expect
from visitor import PASSWORD, sign_in

APPS = Path(os.environ["RIG_APPS"])
PYTHON = APPS / "python/bin/python"
SOURCES = Path(__file__).parent / "apps"
GATED = {"preview_password": PASSWORD, "host_header": os.environ.get("HOST_HEADER", "auto")}


@pytest.fixture
def project(tmp_path):
    yield tmp_path / "project"
    shutil.rmtree(tmp_path / "project", ignore_errors=True)


@pytest.fixture
def start(gateway, project):
    """Runs a command in the project, as a process of this machine."""
    previews = []

    def start(command, port, **fields):
        command = f"cd {project} && exec {command}"
        previews.append(gateway.create(backend="process", command=command, ports=[port], **GATED, **fields))
        return previews[-1]

    yield start
    for preview in previews:
        preview.act("destroy")


def make(project, stock, sources):
    subprocess.run(["cp", "-a", APPS / stock, project], check=True)
    shutil.copytree(SOURCES / sources, project, dirs_exist_ok=True)


def replace(file, pattern, text):
    file.write_text(re.sub(pattern, text, file.read_text()))


def at_every_depth(preview):
    yield "awake"
    for wakes, depth in enumerate(["frozen", "stopped"], start=1):
        preview.act("sleep", depth=depth)
        yield depth
        assert preview.show()["wakes"] == wakes


def enter(page, preview, path="/"):
    page.goto(f"{preview.url}/__wakegate/login?next={path}")
    sign_in(page)
    page.wait_for_url(lambda url: "__wakegate" not in url, wait_until="commit", timeout=60_000)


def reload_until(page, console_text):
    with page.expect_console_message(lambda message: console_text in message.text, timeout=90_000):
        page.reload(timeout=90_000)


def test_vite_hot_reloads_in_docker(gateway, page):
    preview = gateway.create(image="rig-vite", command="npm run dev", ports=[5173], **GATED)
    counter = page.get_by_role("button", name="count is")
    assert page.goto(f"{preview.url}/?from=link#part").status == 401
    sign_in(page)
    expect(counter).to_be_visible()
    assert page.url == f"{preview.url}/?from=link#part"

    for depth in at_every_depth(preview):
        if depth == "stopped":
            page.wait_for_event("console", lambda message: "server connection lost" in message.text)
            assert preview.show()["depth"] == "stopped"
        reload_until(page, "[vite] connected")
        counter.click()
        edit = f"sed -i 's|<h1>.*</h1>|<h1>Edited {depth}</h1>|' /workspace/src/App.jsx"
        subprocess.run(["docker", "exec", f"wakegate-{preview.id}", "sh", "-c", edit], check=True)
        expect(page.get_by_role("heading", name=f"Edited {depth}")).to_be_visible()
        expect(counter, "a full reload would have lost the count").to_contain_text("1")


def call_server_action(page, name):
    expect(page.get_by_text("hydrated")).to_be_visible()
    page.get_by_label("Name").fill(name)
    page.get_by_role("button", name="Greet").click()
    expect(page.get_by_text(f"The server greets {name}")).to_be_visible()


def test_next_hot_reloads_and_runs_a_server_action(start, project, page):
    make(project, "next", "next")
    preview = start("npm run dev", 3000)
    enter(page, preview)
    expect(page.get_by_text("hydrated")).to_be_visible()
    for depth in at_every_depth(preview):
        reload_until(page, "[HMR] connected")
        call_server_action(page, depth)
        replace(project / "app/page.js", "<h1>.*</h1>", f"<h1>Edited {depth}</h1>")
        expect(page.get_by_role("heading", name=f"Edited {depth}")).to_be_visible()
        expect(page.get_by_text(f"The server greets {depth}"), "a full reload would have lost it").to_be_visible()


def test_nexts_production_build_runs_its_action_and_links_to_the_public_name(start, project, page):
    make(project, "next", "next")
    subprocess.run(["npm", "run", "build"], cwd=project, check=True, capture_output=True)
    preview = start("npm start", 3000)
    enter(page, preview)
    for depth in at_every_depth(preview):
        page.goto(f"{preview.url}/elsewhere")
        call_server_action(page, depth)
        assert page.url == f"{preview.url}/?redirected"
        assert page.evaluate("fetch('/whoami').then((answer) => answer.text())") == preview.url


@pytest.mark.parametrize(("version", "greeting"), [("5", "Server started"), ("6.5", "connected")])
def test_webpack_dev_server_reloads(start, project, page, version, greeting):
    make(project, f"webpack-{version}", "webpack")
    preview = start("npx webpack serve --mode development", 8080)
    enter(page, preview)
    expect(page.get_by_role("heading", name="Bundled")).to_be_visible()
    for depth in at_every_depth(preview):
        if depth == "stopped":
            page.wait_for_event("console", lambda message: "WebSocket connection" in message.text)
            assert preview.show()["depth"] == "stopped"
        reload_until(page, f"[webpack-dev-server] {greeting}")
        replace(project / "src/index.js", '"Bundled.*"', f'"Bundled {depth}"')
        expect(page.get_by_role("heading", name=f"Bundled {depth}")).to_be_visible()


def start_django(start, project, **fields):
    project.mkdir()
    environment = {**os.environ, "DJANGO_SUPERUSER_PASSWORD": "admin password"}
    for arguments in [
        "-m django startproject site_root .",
        "manage.py migrate",
        "manage.py createsuperuser --noinput --username admin --email admin@example.com",
    ]:
        subprocess.run([PYTHON, *arguments.split()], cwd=project, env=environment, check=True, capture_output=True)
    return start(f"{PYTHON} manage.py runserver", 8000, **fields)


def sign_in_to_admin(page):
    page.get_by_label("Username").fill("admin")
    page.get_by_label("Password").fill("admin password")
    page.get_by_role("button", name="Log in").click()


def add_group(page, name):
    page.get_by_role("link", name="Django administration").click()
    page.locator(".model-group .addlink").click()
    page.get_by_label("Name:").fill(name)
    page.get_by_role("button", name="Save", exact=True).click()
    expect(page.get_by_text(f"“{name}” was added successfully")).to_be_visible()


def test_djangos_admin_signs_in_and_takes_forms(start, project, page):
    preview = start_django(start, project)
    enter(page, preview, "/admin/")
    sign_in_to_admin(page)
    expect(page.get_by_text("Site administration")).to_be_visible()
    for depth in at_every_depth(preview):
        page.goto(f"{preview.url}/admin/")
        add_group(page, depth)


def test_djangos_admin_works_in_another_sites_frame(start, project, page, other_site):
    preview = start_django(start, project, embed_origins=[other_site.origin("ide.test")])
    link = preview.act("preview-link", path="/admin/")["url"]
    page.goto(other_site.framing("ide.test", link))
    frame = page.frame_locator("iframe")
    sign_in_to_admin(frame)
    add_group(frame, "framed")
    third_party = "document.cookie = 'probe=1; SameSite=None; Secure', document.cookie.includes('probe')"
    assert not page.frames[1].evaluate(third_party), "third-party cookies are meant to be blocked"

    page.goto(other_site.framing("ide.test", f"{preview.url}/admin/"))
    expect(frame.get_by_text("Site administration")).to_be_visible()
    page.goto(f"{preview.url}/admin/")
    expect(page.get_by_role("heading", name="needs a password")).to_be_visible()


def test_jupyterlab_runs_a_cell(start, project, page):
    project.mkdir()
    shutil.copy(SOURCES / "empty.ipynb", project)
    environment = {"HOME": str(project), "JUPYTER_TOKEN": "its-own-token"}
    preview = start(f"{APPS}/python/bin/jupyter-lab --allow-root --no-browser", 8888, env=environment)
    enter(page, preview, "/api")
    expect(page.get_by_text("version")).to_be_visible()
    for number, depth in enumerate(at_every_depth(preview)):
        # A freeze keeps the kernel and its socket, so the open page just goes on.
        if depth != "frozen":
            page.goto(f"{preview.url}/lab/tree/empty.ipynb?token=its-own-token&reset")
            expect(page.get_by_text("| Idle")).to_be_visible()
        page.locator(".jp-Notebook .cm-content").last.fill(f"print('{depth}', {number} + 6 * 7)")
        page.keyboard.press("Shift+Enter")
        expect(page.get_by_text(f"{depth} {number + 42}")).to_be_visible()


def test_grpc_answers_streams_and_fails_with_its_own_status(gateway, start, project):
    project.mkdir()
    preview = start(f"{PYTHON} {SOURCES}/grpc_server.py", 50051)
    url = urllib.parse.urlsplit(preview.url)
    credentials = grpc.ssl_channel_credentials(gateway.ca.read_bytes())
    options = [("grpc.default_authority", url.netloc), ("grpc.enable_http_proxy", 0)]
    call = {"metadata": [("x-wakegate-password", PASSWORD)], "timeout": 60}
    with grpc.secure_channel(f"127.0.0.1:{url.port}", credentials, options) as channel:
        health, echo = HealthStub(channel), channel.stream_stream("/test.Echo/Echo")
        with pytest.raises(grpc.RpcError) as refused:
            health.Check(HealthCheckRequest(), timeout=60)
        assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED

        for _ in at_every_depth(preview):
            messages = [os.urandom(size) for size in [1, 3_000_000, 0, 70_000]]
            echoed = echo(iter(messages), **call)
            assert [next(echoed) for _ in messages] == messages
            assert (echoed.code(), echoed.details()) == (grpc.StatusCode.DATA_LOSS, "in the trailers")

            assert health.Check(HealthCheckRequest(), **call).status == HealthCheckResponse.SERVING
            with pytest.raises(grpc.RpcError) as headers_only:
                health.Check(HealthCheckRequest(service="unknown"), **call)
            assert headers_only.value.code() == grpc.StatusCode.NOT_FOUND
