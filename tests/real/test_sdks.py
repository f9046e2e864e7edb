"""Each unmodified SDK takes a Docker sandbox through its life, with an ordinary token."""

import io
import os
import shutil
import subprocess
import tarfile
import threading
from datetime import timedelta
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from vercel.api import session
from vercel.sandbox import sync as sdk

from rig.gateway import serve

SETTINGS = """
backends.docker.image = "rig-sdk"
sources.allowed_networks = ["127.0.0.1"]
"""


@pytest.fixture
def gateway(tmp_path):
    with serve(tmp_path / "gateway", settings=SETTINGS) as gateway:
        yield gateway


@pytest.fixture
def token(gateway):
    return gateway.call("POST", "/v1/tokens")["token"]


@pytest.fixture
def tarball(tmp_path):
    (tmp_path / "www").mkdir()
    with tarfile.open(tmp_path / "www/app.tgz", "w:gz") as archive:
        entry = tarfile.TarInfo("app-main/seeded")
        entry.size = len(contents := b"from the tarball\n")
        archive.addfile(entry, io.BytesIO(contents))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "www")) as site:
        threading.Thread(target=site.serve_forever).start()
        yield f"http://127.0.0.1:{site.server_port}/app.tgz"
        site.shutdown()


@pytest.mark.parametrize("suite", ["npm-1.mjs", "npm-5.mjs"])
def test_npm(suite, gateway, token, tarball, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("sdks"), tmp_path / "suite")
    (folder / "node_modules").symlink_to(Path(os.environ["RIG_APPS"], "sdks/node_modules"))
    variables = {"BASE": gateway.api_url, "TOKEN": token, "TARBALL": tarball, "CA": str(gateway.ca)}
    subprocess.run(["node", suite], cwd=folder, env={"PATH": os.environ["PATH"], **variables}, check=True, timeout=300)
    assert gateway.api("GET", "")["sandboxes"] == []


def test_python(gateway, token, tarball, monkeypatch):
    for name, value in {"TOKEN": token, "TEAM_ID": "team", "PROJECT_ID": "prj"}.items():
        monkeypatch.setenv(f"VERCEL_{name}", value)
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("no_proxy", "*")
    contents = os.urandom(300_000)
    with session(service_options=[sdk.SandboxServiceOptions(base_url=gateway.api_url)]):
        with sdk.create_sandbox(name="py", source=sdk.TarballSource(url=tarball), ports=[3000], tags={"a": "1"}) as box:
            done = box.run_process("sh", ["-c", "cat seeded; echo é >&2; exit 3"], capture_output=True)
            assert (done.returncode, done.stdout, done.stderr) == (3, "from the tarball\n", "é\n")
            echo = box.create_process("cat", stdin=subprocess.PIPE)
            assert echo.communicate("typed")[0] == "typed"
            sleeper = box.create_process("sleep", ["100"])
            assert sleeper.id in [process.id for process in box.query_processes()]
            sleeper.terminate()
            assert sleeper.wait() == 143

            box.fs.mkdir("made/deep")
            box.fs.write_bytes("made/deep/bytes", contents)
            assert box.fs.read_bytes("made/deep/bytes") == contents
            assert [entry.path for entry in box.fs.listdir("made")] == ["deep"]
            with pytest.raises(sdk.SandboxPathNotFoundError):
                box.fs.read_text("missing")

            with box.open_interactive("sh", cols=90, rows=20) as terminal:
                terminal.stream.write(b"stty size; exit 4\n")
                assert b"20 90" in terminal.stream.read()
                assert terminal.wait() == 4

            box.extend_execution_time_limit(timedelta(minutes=1))
            box.update(tags={"a": "2"})
            box.stop()
            assert box.fs.exists("made/deep/bytes")

            snapshot = box.snapshot()
            with (
                sdk.create_sandbox(source=sdk.SnapshotSource(snapshot_id=snapshot.id), __wait=False) as copy,
                sdk.fork_sandbox(source_sandbox="py", name="py-fork") as fork,
            ):
                assert copy.fs.read_bytes("made/deep/bytes") == fork.fs.read_bytes("made/deep/bytes") == contents
                assert [found.name for found in sdk.query_sandboxes(page_size=1)] == ["py-fork", copy.name, "py"]
                assert sdk.get_sandbox(name="py-fork").tags == {"a": "2"}
            assert [found.id for found in sdk.query_snapshots()] == [snapshot.id]
            snapshot.delete()
        assert list(sdk.query_sandboxes()) == []
