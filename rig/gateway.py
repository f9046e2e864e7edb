"""Starts `wakegate serve` and calls its API, for the browser tests and the benchmark."""

import json
import os
import subprocess
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
SETTINGS = """
domain = "preview.test"
log_level = "warn"
gateway.https = "127.0.0.1:0"
api.listen = "127.0.0.1:0"
"""


@dataclass(frozen=True)
class Gateway:
    pid: int
    api_url: str
    state: Path

    @property
    def ca(self) -> Path:
        return self.state / "ca.pem"

    @property
    def token(self) -> str:
        return (self.state / "admin.token").read_text().strip()

    def api(self, method: str, path: str, body: Json | None = None) -> Json:
        """`path` follows /v1/sandboxes."""
        return self.call(method, f"/v1/sandboxes{path}", body)

    def call(self, method: str, path: str, body: Json | None = None) -> Json:
        request = urllib.request.Request(
            f"{self.api_url}{path}",
            method=method,
            data=None if body is None else json.dumps(body).encode(),
            headers={"Authorization": f"Bearer {self.token}"},
        )
        with DIRECT.open(request, timeout=120) as response:
            answer: Json = json.loads(response.read() or "{}")
            return answer

    def create(self, **fields: object) -> "Preview":
        created = self.api("POST", "", {"lifecycle": "workspace", **fields})
        return Preview(self, created["sandbox"]["id"], [route["url"] for route in created["routes"]])


@dataclass(frozen=True)
class Preview:
    gateway: Gateway
    id: str
    urls: list[str]

    @property
    def url(self) -> str:
        return self.urls[0]

    def show(self) -> Json:
        sandbox: Json = self.gateway.api("GET", f"/{self.id}")["sandbox"]
        return sandbox

    def act(self, action: str, **body: object) -> Json:
        return self.gateway.api("POST", f"/{self.id}/{action}", body)


@contextmanager
def serve(
    folder: Path,
    prefix: Sequence[str] = (),
    settings: str = "",
    program: str | None = None,
    destroy: bool = True,
    on_host: bool = True,
) -> Iterator[Gateway]:
    """Runs `program`, or the one in RIG_WAKEGATE, behind `prefix`, and destroys its sandboxes afterwards."""
    folder.mkdir(exist_ok=True)
    config = folder / "wakegate.toml"
    config.write_text(SETTINGS + ("backends.process = {}\n" if on_host else "") + settings)
    command = [*prefix, program or os.environ["RIG_WAKEGATE"], "serve", "--config", str(config)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            api_url = next(line.split()[1] for line in process.stdout or () if line.startswith("API"))
            gateway = Gateway(process.pid, api_url, folder / "state")
            try:
                yield gateway
            finally:
                while destroy and (left := gateway.api("GET", "?limit=100")["sandboxes"]):
                    for sandbox in left:
                        gateway.api("POST", f"/{sandbox['id']}/destroy")
        finally:
            process.terminate()
