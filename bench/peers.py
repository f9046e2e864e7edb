"""The proxies under test, each on one core and all in front of one origin."""

import http.client
import os
import subprocess
import urllib.parse
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from string import Template

from rig.gateway import Preview, serve
from rig.net import connect, wait_for_port

PROXY_CORE = 0
# The origin and the load generator.
OTHER_CORE = 1
PASSWORD = "benchmark password"
SIZES = {"1k": 1 << 10, "32k": 32 << 10, "1m": 1 << 20}
# The benchmark has a network namespace to itself, so these are free.
PORTS = {"origin": 9000, "nginx": 9001, "nginx_auth": 9002, "haproxy": 9003}


@dataclass(frozen=True)
class Proxy:
    name: str
    pid: int
    port: int
    host: str
    cookie: str
    gated: bool

    def cpu_seconds(self) -> float:
        """Of all its threads, and of nginx's worker."""
        pids = [self.pid] + (children(self.pid) if self.name.startswith("nginx") else [])
        tasks = [task for pid in pids for task in Path(f"/proc/{pid}/task").iterdir()]
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def children(pid: int) -> list[int]:
    return [int(child) for child in subprocess.check_output(["pgrep", "--parent", str(pid)]).split()]


def sign_in(preview: Preview) -> tuple[http.client.HTTPConnection, str]:
    """An open connection, and the cookie."""
    url = urllib.parse.urlsplit(preview.url)
    connection = connect(url.hostname or "", url.port or 443)
    connection.request("POST", "/__wakegate/login", urllib.parse.urlencode({"password": PASSWORD}))
    response = connection.getresponse()
    response.read()
    return connection, response.headers["set-cookie"].split(";")[0]


def check_gate(proxy: Proxy) -> None:
    connection = connect(proxy.host, proxy.port)
    connection.request("GET", "/1k")
    status = connection.getresponse().status
    connection.close()
    if status != (401 if proxy.gated else 200):
        raise RuntimeError(f"{proxy.name} answered {status} to a request with no cookie")


@contextmanager
def all_running(folder: Path) -> Iterator[list[Proxy]]:
    """Wakegate comes first."""
    folder.chmod(0o755)
    for name, size in SIZES.items():
        (folder / name).write_bytes(os.urandom(size))
    certificate = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=peer -keyout peer.pem.key"
    subprocess.run(["openssl", *certificate.split(), "-out", "peer.pem"], cwd=folder, check=True, capture_output=True)

    def configure(template: str, name: str, **values: object) -> str:
        text = (Path(__file__).parent / "peers" / template).read_text()
        (folder / name).write_text(Template(text).substitute(PORTS, folder=folder, name=name, **values))
        return str(folder / name)

    def nginx(template: str, name: str, **values: object) -> list[str]:
        return ["nginx", "-e", "stderr", "-p", str(folder), "-c", configure(template, f"{name}.conf", **values)]

    pinned = ["taskset", "--cpu-list", str(PROXY_CORE)]
    with ExitStack() as running:
        gateway = running.enter_context(serve(folder, pinned))
        origin = ["taskset", "--cpu-list", str(OTHER_CORE), *nginx("origin.conf", "origin")]
        preview = gateway.create(backend="process", command=origin, ports=[PORTS["origin"]], preview_password=PASSWORD)
        # The peers' traffic is no activity of the sandbox's, but Wakegate's turn comes well within its idle timeout.
        wait_for_port(PORTS["origin"])
        connection, cookie = sign_in(preview)
        connection.close()
        proxies = [Proxy("Wakegate, gate on", gateway.pid, connection.port, connection.host, cookie, gated=True)]

        with_auth = nginx("nginx.conf", "auth", port=PORTS["nginx_auth"], auth="/auth")
        for name, port, command in [
            ("nginx with auth_request", PORTS["nginx_auth"], with_auth),
            ("nginx, no gate", PORTS["nginx"], nginx("nginx.conf", "open", port=PORTS["nginx"], auth="off")),
            ("HAProxy, no gate", PORTS["haproxy"], ["haproxy", "-db", "-f", configure("haproxy.cfg", "haproxy.cfg")]),
        ]:
            process = running.enter_context(subprocess.Popen([*pinned, *command]))
            running.callback(process.terminate)
            wait_for_port(port)
            proxies.append(Proxy(name, process.pid, port, connection.host, cookie, gated=command is with_auth))
        for proxy in proxies:
            check_gate(proxy)
        yield proxies
