"""A folder with a certificate, files to serve and settings, in which proxies and origins are started."""

import itertools
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from string import Template

from bench.usage import LIBC
from rig.net import wait_for_port

PROXY_CORE = 0
# The origins and the load generators.
OTHER_CORE = 1
CLONE_NEWNET = 0x4000_0000
SIZES = {"1k": 1 << 10, "32k": 32 << 10, "1m": 1 << 20}

# The benchmark has a network namespace to itself, so these are free.
PORTS = itertools.count(9000)


def on_core(core: int) -> list[str]:
    return ["taskset", "--cpu-list", str(core)]


def own_program(name: str) -> str:
    """One of bench/programs."""
    return f"{os.environ['RIG_PROGRAMS']}/{name}"


class Stage:
    def __init__(self, folder: Path, running: ExitStack) -> None:
        self.folder, self.running = folder, running
        self.certificate, self.key = folder / "peer.pem", folder / "peer.pem.key"
        folder.chmod(0o755)
        for name, size in SIZES.items():
            (folder / name).write_bytes(os.urandom(size))
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=peer"
        request += " -addext subjectAltName=DNS:*.preview.test -addext basicConstraints=CA:FALSE"
        files = ["-keyout", str(self.key), "-out", str(self.certificate)]
        subprocess.run(["openssl", *request.split(), *files], check=True, capture_output=True)

    def configure(self, template: str, port: int, **values: object) -> str:
        """Fills in one of bench/peers, and returns its path."""
        text = (Path(__file__).parent / "peers" / template).read_text()
        path = self.folder / f"{port}-{template}"
        path.write_text(Template(text).substitute(folder=self.folder, name=path.stem, port=port, **values))
        return str(path)

    def nginx(self, template: str, port: int, **values: object) -> list[str]:
        return ["nginx", "-e", "stderr", "-p", str(self.folder), "-c", self.configure(template, port, **values)]

    def start(self, command: list[str], port: int) -> int:
        """Returns its pid once it listens. It ends with the stage."""
        log = self.running.enter_context((self.folder / f"{port}.log").open("w"))
        environment = {**os.environ, "HOME": str(self.folder)}
        process = self.running.enter_context(subprocess.Popen(command, stdout=log, stderr=log, env=environment))
        # The signal on which all of the peers end without a period of grace.
        self.running.callback(process.send_signal, signal.SIGINT)
        try:
            wait_for_port(port)
        except TimeoutError as error:
            raise RuntimeError(f"{command} did not start:\n{Path(log.name).read_text()}") from error
        return process.pid


@contextmanager
def new_stage() -> Iterator[Stage]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        yield Stage(Path(folder), running)


@contextmanager
def own_network() -> Iterator[None]:
    """Away from the engine, whose firewall rules would add to every packet's cost."""
    with open("/proc/self/ns/net") as home:
        if LIBC.unshare(CLONE_NEWNET):
            raise PermissionError("cannot make a network namespace")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            LIBC.setns(home.fileno(), CLONE_NEWNET)
