"""Time to first byte from a Node server in Docker at each depth of sleep, beside the engine's own calls."""

import http.client
import json
import os
import socket
import statistics
import time
from collections.abc import Callable

from bench.peers import PASSWORD, sign_in
from bench.report import percentile, print_table
from rig.gateway import Gateway, Json

APP = [
    "node",
    "-e",
    "require('http').createServer((_, reply) => reply.end('hello')).listen(3000, '0.0.0.0');"
    "process.on('SIGTERM', () => process.exit())",
]
# Before every sample, so that each starts on an idle machine, as a real wake does.
SETTLE_SECONDS = 0.1

# Something to do beforehand, and something to time.
Case = tuple[Callable[[], object], Callable[[], object]]


class PlainContainer:
    """The same app under Docker alone, driven over an open connection to the engine."""

    def __init__(self) -> None:
        self.engine = http.client.HTTPConnection("docker")
        self.engine.sock = socket.socket(socket.AF_UNIX)
        self.engine.sock.connect(os.environ["RIG_DOCKER_HOST"].removeprefix("unix://"))
        self.id = self.call("POST", "create", {"Image": "rig-node", "Cmd": APP})["Id"]
        self.do("start")
        networks = self.call("GET", f"{self.id}/json")["NetworkSettings"]["Networks"]
        # It is alone on its bridge, so it gets the same address at every start.
        self.address: str = networks["bridge"]["IPAddress"]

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
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            connection = http.client.HTTPConnection(self.address, 3000, timeout=30)
            try:
                return get(connection, {})
            except ConnectionRefusedError:
                time.sleep(0.001)
            finally:
                connection.close()
        raise TimeoutError("the plain container never listened")


def get(connection: http.client.HTTPConnection, headers: dict[str, str]) -> None:
    connection.request("GET", "/", headers=headers)
    response = connection.getresponse()
    if (response.status, response.read()) != (200, b"hello"):
        raise RuntimeError(f"the app answered {response.status}")


def interleave(cases: dict[str, Case], count: int) -> dict[str, list[float]]:
    millis: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(count):
        for name, (prepare, timed) in cases.items():
            prepare()
            time.sleep(SETTLE_SECONDS)
            began = time.perf_counter()
            timed()
            millis[name].append((time.perf_counter() - began) * 1000)
    return millis


def measure(gateway: Gateway, thaws: int, boots: int) -> None:
    preview = gateway.create(image="rig-node", command=APP, ports=[3000], preview_password=PASSWORD)
    connection, cookie = sign_in(preview)
    plain = PlainContainer()

    def visit() -> None:
        get(connection, {"Cookie": cookie})

    visit()
    plain.get_after(None)
    shallow: dict[str, Case] = {
        "Wakegate, awake": (lambda: None, visit),
        "Wakegate, from `frozen`": (lambda: preview.act("sleep", depth="frozen"), visit),
        "Docker alone, running": (lambda: None, lambda: plain.get_after(None)),
        "Docker alone, unpause": (lambda: plain.do("pause"), lambda: plain.get_after("unpause")),
    }
    deep: dict[str, Case] = {
        "Wakegate, from `stopped`": (lambda: preview.act("sleep", depth="stopped"), visit),
        "Docker alone, start": (lambda: plain.do("stop"), lambda: plain.get_after("start")),
    }
    millis = interleave(shallow, thaws) | interleave(deep, boots)
    plain.call("DELETE", f"{plain.id}?force=true")
    if preview.show()["wakes"] != thaws + boots:
        raise RuntimeError("a sample did not wake the sandbox")

    rows = [
        [name, str(len(all)), *(f"{percentile(all, rank):.2f}" for rank in (10, 50, 99))]
        for name, all in millis.items()
    ]
    print_table(["First byte, in ms", "Samples", "p10", "p50", "p99"], rows)
    awake, frozen, _, unpause, stopped, start = (statistics.median(all) for all in millis.values())
    print(f"\nA thaw adds {frozen - awake:.2f} ms, and is {unpause / frozen:.1f} times as fast as Docker's unpause.")
    print(f"A boot takes {stopped / start:.2f} times as long as Docker's start.")
