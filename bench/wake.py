"""Time to first byte from a Node server in Docker at each depth of sleep, beside the engine's own calls."""

import http.client
import json
import os
import socket
import subprocess
import time
from contextlib import closing
from functools import cache, partial
from pathlib import Path

from bench.options import Options
from bench.peers import PASSWORD, sign_in, start_gateway
from bench.report import with_spread
from bench.stage import new_stage
from bench.timing import Case, interleave, print_times
from rig.gateway import Gateway, Json

# It closes each connection, so every request takes a new one, as a request after a real sleep does.
SERVER = """require('http').createServer((request, reply) => {
    if (request.url === '/touch') globalThis.held?.includes('not in there');
    reply.setHeader('Connection', 'close').end('hello');
}).listen(3000, '0.0.0.0');
process.on('SIGTERM', () => process.exit())"""
SMALL_APP = ["node", "-e", SERVER]
LARGE_APP = ["node", "-e", f"globalThis.held = require('crypto').randomBytes(200 << 20); {SERVER}"]
# Long enough after a wake for Wakegate to have noted which pages it took.
AWAKE_SECONDS = 0.6
# The plain container needs a fixed address, and so a network with a subnet of its own.
NETWORK, SUBNET, PLAIN_ADDRESS = "wakes", "10.77.0.0/24", "10.77.0.200"


class Visited:
    """A gated sandbox, and a visitor who is signed in to it over an open connection."""

    def __init__(self, gateway: Gateway, command: list[str]) -> None:
        self.preview = gateway.create(image="rig-node", command=command, ports=[3000], preview_password=PASSWORD)
        self.connection, self.host = sign_in(self.preview.url)
        self.visit()

    def visit(self, wakes: bool = False, path: str = "/") -> None:
        timing = get(self.connection, {"Cookie": self.host.cookie}, path).getheader("server-timing", "")
        if wakes and "wake" not in timing:
            raise RuntimeError("a sample did not wake the sandbox")

    def sleep(self, depth: str) -> None:
        self.preview.act("sleep", depth=depth)

    def memory_bytes(self) -> int:
        """As its cgroup counts it."""
        inspect = ["docker", "inspect", "--format", "{{.Id}}", f"wakegate-{self.preview.id}"]
        cgroup = f"{Path(os.environ['RIG_FOLDER']).name}/{subprocess.check_output(inspect, text=True).strip()}"
        v1 = Path(f"/sys/fs/cgroup/memory/{cgroup}/memory.usage_in_bytes")
        return int((v1 if v1.exists() else Path(f"/sys/fs/cgroup/{cgroup}/memory.current")).read_text())

    def wake_from(self, depth: str) -> Case:
        return partial(self.sleep, depth), partial(self.visit, wakes=True)

    def first_wake_from_swap(self) -> Case:
        """After a new boot, so that no earlier wake has shown what to read ahead."""

        def prepare() -> None:
            self.preview.act("restart")
            self.visit()
            self.sleep("paged_out")

        return prepare, partial(self.visit, wakes=True)


class PlainContainer:
    """The same app under Docker alone, on the sandboxes' network, driven over an open connection to the engine."""

    def __init__(self, command: list[str], address: str) -> None:
        self.engine = http.client.HTTPConnection("docker")
        self.engine.sock = socket.socket(socket.AF_UNIX)
        self.engine.sock.connect(os.environ["RIG_DOCKER_HOST"].removeprefix("unix://"))
        self.address = address
        network = {"EndpointsConfig": {NETWORK: {"IPAMConfig": {"IPv4Address": address}}}}
        settings = {"Image": "rig-node", "Cmd": command, "HostConfig": {"NetworkMode": NETWORK}}
        self.id = self.call("POST", "create", {**settings, "NetworkingConfig": network})["Id"]
        self.get_after("start")

    def call(self, method: str, path: str, body: Json | None = None) -> Json:
        payload = None if body is None else json.dumps(body)
        self.engine.request(method, f"/containers/{path}", payload, {"Content-Type": "application/json"})
        response = self.engine.getresponse()
        answer: Json = json.loads(response.read() or "{}")
        if response.status >= 300:
            raise RuntimeError(f"Docker refused {path}: {answer}")
        return answer

    def do(self, action: str) -> None:
        self.call("POST", f"{self.id}/{action}")

    def get_after(self, action: str | None) -> None:
        if action:
            self.do(action)
        first_byte(self.address)

    def undo(self, action: str, opposite: str) -> Case:
        return partial(self.do, action), partial(self.get_after, opposite)

    def close(self) -> None:
        self.call("DELETE", f"{self.id}?force=true")


def first_byte(address: str) -> None:
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        with closing(http.client.HTTPConnection(address, 3000, timeout=30)) as connection:
            try:
                get(connection, {})
                return
            except ConnectionRefusedError:
                time.sleep(0.001)
    raise TimeoutError("the plain container never listened")


@cache
def ensure_network() -> None:
    network = ["--subnet", SUBNET, "--opt", "com.docker.network.bridge.enable_icc=false", NETWORK]
    subprocess.run(["docker", "network", "create", *network], check=True, capture_output=True)


def get(connection: http.client.HTTPConnection, headers: dict[str, str], path: str = "/") -> http.client.HTTPResponse:
    connection.request("GET", path, headers=headers)
    response = connection.getresponse()
    if (response.status, response.read()) != (200, b"hello"):
        raise RuntimeError(f"the app answered {response.status}")
    return response


def small_app(gateway: Gateway, count: int) -> None:
    # Any real server has another sleeper. With none, cgroup v1 rewrites kernel code at every thaw, for Docker too.
    Visited(gateway, SMALL_APP).sleep("frozen")
    ours = Visited(gateway, SMALL_APP)
    with closing(PlainContainer(SMALL_APP, PLAIN_ADDRESS)) as plain:
        shallow: dict[str, Case] = {
            "Wakegate, awake": (lambda: None, ours.visit),
            "Wakegate, from `frozen`": ours.wake_from("frozen"),
            "Docker alone, running": (lambda: None, partial(plain.get_after, None)),
            "Docker alone, unpause": plain.undo("pause", "unpause"),
        }
        deep = {
            "Wakegate, from `stopped`": ours.wake_from("stopped"),
            "Docker alone, start": plain.undo("stop", "start"),
        }
        millis = interleave(shallow, count) | interleave(deep, count)
    awake, frozen, _, unpause, stopped, start = print_times("First byte from a small app", millis)
    print(f"\nA thaw adds {frozen - awake:.2f} ms, and is {unpause / frozen:.1f} times as fast as Docker's unpause.")
    print(f"A boot takes {stopped / start:.2f} times as long as Docker's start.")


def large_app(gateway: Gateway, count: int) -> None:
    ours, released, read_back = Visited(gateway, LARGE_APP), [], []

    def page_out() -> None:
        time.sleep(AWAKE_SECONDS)
        # Its memory must be back, or there would be nothing to release.
        began = time.perf_counter()
        ours.visit(path="/touch")
        read_back.append((time.perf_counter() - began) * 1000)
        before = ours.memory_bytes()
        ours.sleep("paged_out")
        released.append(100 - ours.memory_bytes() / before * 100)

    with closing(PlainContainer(LARGE_APP, PLAIN_ADDRESS)) as plain:
        ours.sleep("paged_out")
        ours.visit()
        cases: dict[str, Case] = {
            "Wakegate, from `paged_out`": (page_out, partial(ours.visit, wakes=True)),
            "Docker alone, start": plain.undo("stop", "start"),
        }
        millis = interleave(cases, count)
    millis |= interleave({"Wakegate, a boot's first from `paged_out`": ours.first_wake_from_swap()}, count // 10)
    paged_out, start, first = print_times("First byte from an app with 200 MiB", millis)
    print(f"\nA page-out releases {with_spread(released, 1)}% of the container's memory.")
    print(f"A request that then reads all of the 200 MiB takes {with_spread(read_back, 0)} ms.")
    print(
        f"The wake is {start / paged_out:.1f} times as fast as Docker's start, and the first {start / first:.1f} times."
    )


def measure(options: Options) -> None:
    # A wake is measured as users meet it, with nothing pinned.
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    ensure_network()
    with new_stage() as stage:
        settings = f"backends.docker.network = '{NETWORK}'"
        gateway = start_gateway(stage, pinned=False, settings=settings)
        for name, table in [("small", small_app), ("large", large_app)]:
            if options.wants_row(name):
                table(gateway, 20 if options.quick else 200)
