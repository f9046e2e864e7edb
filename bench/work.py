"""Commands, files and creation through the API, the command line and an SDK, beside Docker's own."""

import http.client
import json
import os
import random
import statistics
import subprocess
import urllib.parse
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from vercel.api import session
from vercel.sandbox import sync as sdk

from bench.options import Options
from bench.peers import start_gateway
from bench.report import percentile, print_table
from bench.stage import new_stage
from bench.timing import Case, interleave
from bench.wake import NETWORK, PLAIN_ADDRESS, SMALL_APP, ensure_network, first_byte, get
from rig.gateway import Gateway
from rig.net import connect


def run(*command: str | Path, output: bytes | None = None) -> None:
    printed = subprocess.run(command, check=True, stdin=subprocess.DEVNULL, capture_output=True).stdout
    if output is not None and printed != output:
        raise RuntimeError(f"{command} printed {printed[:100]!r}")


def nothing() -> None:
    pass


def expect(actual: object, wanted: object) -> None:
    if actual != wanted:
        raise RuntimeError(f"expected {wanted!r}, and got {actual!r}")


class Workbench:
    """One sandbox. Docker's own commands go to the same container."""

    def __init__(self, gateway: Gateway, folder: Path) -> None:
        self.gateway, self.folder = gateway, folder
        self.preview = gateway.create(name="bench", image="rig-node", command="sleep 100000")
        self.container = f"wakegate-{self.preview.id}"
        self.box = sdk.get_sandbox(name="bench")
        self.cli = partial(run, os.environ["RIG_WAKEGATE"], "sandbox")
        self.connection = http.client.HTTPConnection(gateway.api_url.removeprefix("http://"))

    def call(self, method: str, path: str, body: bytes, **headers: str) -> bytes:
        """Over an open connection."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers["Authorization"] = f"Bearer {self.gateway.token}"
        self.connection.request(method, f"/v1/sandboxes/{self.preview.id}/{path}", body, headers)
        response = self.connection.getresponse()
        expect(response.status < 300, True)
        return response.read()

    def sh(self, line: str) -> object:
        return json.loads(self.call("POST", "exec", json.dumps({"cmd": line}).encode()))["stdout"]

    def command(self) -> dict[str, Case]:
        body = json.dumps({"cmd": ["echo", "hi"]}).encode()
        timed: dict[str, Callable[[], object]] = {
            "`docker exec`": partial(run, "docker", "exec", self.container, "echo", "hi", output=b"hi\n"),
            "API": lambda: expect(json.loads(self.call("POST", "exec", body))["stdout"], "hi\n"),
            "CLI": partial(self.cli, "exec", "bench", "echo", "hi", output=b"hi\n"),
            "Python SDK": lambda: expect(self.box.run_process("echo", ["hi"], capture_output=True).stdout, "hi\n"),
        }
        return {name: (nothing, action) for name, action in timed.items()}

    def output(self, size: int) -> dict[str, Case]:
        command, wanted = ["head", "-c", str(size), "/dev/zero"], bytes(size)
        return {
            "`docker exec`": (nothing, partial(run, "docker", "exec", self.container, *command, output=wanted)),
            "CLI": (nothing, partial(self.cli, "exec", "bench", *command, output=wanted)),
        }

    def files_in(self, count: int, size: int) -> dict[str, Case]:
        source, numbers = self.folder / f"{count}-files", random.Random(count)
        files = {f"d{index % 20}/f{index}": numbers.randbytes(size) for index in range(count)}
        for name, contents in files.items():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_bytes(contents)
        tar = subprocess.check_output(["tar", "--create", "--directory", source, "."])
        self.sh("rm -rf in")
        self.call("POST", "fs/write", tar, content_type="application/x-tar", x_cwd="in")

        def check_and_clear() -> None:
            expect(self.sh("find in -type f -exec cat {} + | wc -c; rm -r in; sync"), f"{count * size}\n")

        def through_sdk() -> None:
            with self.box.fs.batch(cwd="in") as batch:
                for name, contents in files.items():
                    batch.write_bytes(name, contents)

        timed: dict[str, Callable[[], object]] = {
            "`docker cp`": partial(run, "docker", "cp", source, f"{self.container}:/workspace/in"),
            "API": partial(self.call, "POST", "fs/write", tar, content_type="application/x-tar", x_cwd="in"),
            "CLI": partial(self.cli, "cp", source, "bench:in"),
            "Python SDK": through_sdk,
        }
        return {name: (check_and_clear, action) for name, action in timed.items()}

    def file_out(self, size: int) -> dict[str, Case]:
        self.sh(f"rm -rf in; head -c {size} /dev/urandom > large")
        target = self.folder / "large"
        target.write_bytes(bytes(size))

        def check_and_clear() -> None:
            expect(target.stat().st_size, size)
            target.unlink()

        return {
            "`docker cp`": (
                check_and_clear,
                partial(run, "docker", "cp", f"{self.container}:/workspace/large", target),
            ),
            "CLI": (check_and_clear, partial(self.cli, "cp", "bench:large", target)),
        }


def creation(gateway: Gateway) -> dict[str, Case]:
    def clear() -> None:
        subprocess.run(["docker", "rm", "--force", "plain"], check=False, capture_output=True)
        for sandbox in gateway.api("GET", "?name=new")["sandboxes"]:
            gateway.api("POST", f"/{sandbox['id']}/destroy")

    def docker_run() -> None:
        run(
            "docker",
            "run",
            "--detach",
            "--name=plain",
            f"--network={NETWORK}",
            f"--ip={PLAIN_ADDRESS}",
            "rig-node",
            *SMALL_APP,
        )
        first_byte(PLAIN_ADDRESS)

    def visit(url: str) -> None:
        parts = urllib.parse.urlsplit(url)
        with closing(connect(parts.hostname or "", parts.port or 443)) as connection:
            get(connection, {})

    def through_cli() -> None:
        create = ["sandbox", "create", "--name=new", "--image=rig-node", "--port=3000", "--json", "--", *SMALL_APP]
        visit(
            json.loads(subprocess.check_output([os.environ["RIG_WAKEGATE"], *create], stderr=subprocess.DEVNULL))[
                "routes"
            ][0]["url"]
        )

    return {
        "`docker run`": (clear, docker_run),
        "API": (
            clear,
            lambda: visit(gateway.create(name="new", image="rig-node", command=SMALL_APP, ports=[3000]).url),
        ),
        "CLI": (clear, through_cli),
    }


def measure(options: Options) -> None:
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    ensure_network()
    with new_stage() as stage:
        gateway = start_gateway(stage, pinned=False, settings=f"backends.docker.network = '{NETWORK}'")
        os.environ.update(WAKEGATE_SERVER=gateway.api_url, WAKEGATE_TOKEN=gateway.token, no_proxy="*")
        os.environ.update(VERCEL_TOKEN=gateway.token, VERCEL_TEAM_ID="team", VERCEL_PROJECT_ID="project")
        with session(service_options=[sdk.SandboxServiceOptions(base_url=gateway.api_url)]):
            bench, rows = Workbench(gateway, stage.folder), []
            works: list[tuple[str, Callable[[], dict[str, Case]], int]] = [
                ("A command's round trip", bench.command, 100),
                ("64 MiB of output", partial(bench.output, 64 << 20), 10),
                ("1,000 files of 1 KiB in", partial(bench.files_in, 1000, 1 << 10), 30),
                ("A file of 128 MiB in", partial(bench.files_in, 1, 128 << 20), 10),
                ("A file of 128 MiB out", partial(bench.file_out, 128 << 20), 10),
                ("Create to first byte", partial(creation, gateway), 30),
            ]
            for work, cases, count in works:
                millis = interleave(cases(), 5 if options.quick else count) if options.wants_row(work) else {}
                medians = [statistics.median(all) for all in millis.values()]
                for index, (through, all) in enumerate(millis.items()):
                    spread = f"{medians[index]:.1f} ({percentile(all, 10):.1f}–{percentile(all, 90):.1f})"
                    rows.append(
                        [work, through, spread, ""]
                        if index == 0
                        else ["", through, spread, f"{medians[0] / medians[index]:.2f}"]
                    )
    subprocess.run(["docker", "rm", "--force", "plain"], check=False, capture_output=True)
    print_table(["Work", "Through", "ms: p50 (p10–p90)", "Times as fast as Docker"], rows)
