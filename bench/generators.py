"""Puts load on a proxy, with h2load or the benchmark's own driver. A wrong response is an error."""

import json
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from bench.peers import Proxy
from bench.report import percentile
from bench.stage import SIZES, own_program

BROWSER_HEADERS = [
    "user-agent: Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36",
    "accept: */*",
    "accept-encoding: gzip, deflate, br, zstd",
    "accept-language: en-GB,en;q=0.9",
    'sec-ch-ua: "Chromium";v="140", "Not=A?Brand";v="24"',
    "sec-ch-ua-mobile: ?0",
    'sec-ch-ua-platform: "Linux"',
    "sec-fetch-dest: empty",
    "sec-fetch-mode: cors",
    "sec-fetch-site: same-origin",
]


@dataclass(frozen=True)
class Pace:
    per_second: float
    p99_millis: float


@dataclass(frozen=True)
class H2load:
    clients: int
    # For each connection. None means HTTP/1.1.
    streams: int | None
    file: str
    upload: bool = False

    def __call__(self, proxy: Proxy, count: int) -> Pace:
        host = proxy.hosts[0]
        origin = f"https://{host.name}:{proxy.port}"
        headers = [*BROWSER_HEADERS, f"referer: {origin}/", f"cookie: theme=dark; {host.cookie}"]
        with tempfile.TemporaryDirectory() as folder:
            log, body = Path(folder, "log"), Path(folder, "body")
            command = ["h2load", f"--clients={self.clients}", f"--requests={count}", f"--log-file={log}"]
            command += [f"--max-concurrent-streams={self.streams}" if self.streams else "--h1"]
            command += ["--tls13-ciphers=TLS_AES_128_GCM_SHA256", f"--connect-to=127.0.0.1:{proxy.port}"]
            if self.upload:
                body.write_bytes(bytes(SIZES["1m"]))
                command += [f"--data={body}"]
            command += [*(f"--header={header}" for header in headers), f"{origin}/{self.file}"]
            output = subprocess.run(command, check=True, capture_output=True, text=True, timeout=300).stdout
            responses = [line.split() for line in log.read_text().splitlines()]

        rate = re.search(r"([\d.]+) req/s", output)
        whole = f"({count * SIZES[self.file]}) data" in output
        if not rate or not whole or [status for _, status, _ in responses] != ["200"] * count:
            raise RuntimeError(f"{proxy.name} failed at {self}:\n{output}")
        return Pace(float(rate[1]), percentile([int(micros) for *_, micros in responses], 99) / 1000)


@dataclass(frozen=True)
class Driver:
    """`bench/programs/src/bin/driver` has the loads."""

    load: str
    clients: int
    path: str = "/1k"
    pause_ms: int = 0

    def command(self, proxy: Proxy, count: int) -> list[str]:
        command = [own_program("driver"), self.load, f"--port={proxy.port}", f"--authority={proxy.authority}"]
        command += [f"--path={self.path}", f"--pause-ms={self.pause_ms}"]
        command += [f"--clients={self.clients}", f"--each={count // self.clients}"]
        command += [f"--header={header}" for header in BROWSER_HEADERS]
        return command + [f"--target={host.name}=theme=dark; {host.cookie}" for host in proxy.hosts]

    def __call__(self, proxy: Proxy, count: int) -> Pace:
        outcome = subprocess.run(self.command(proxy, count), stdout=subprocess.PIPE, timeout=300, check=False)
        if outcome.returncode:
            raise RuntimeError(f"{proxy.name} failed at {self}")
        report = json.loads(outcome.stdout)
        # Each client's first connection has nothing to resume.
        if report["resumed"] != (count - self.clients if self.load == "resumed" else 0):
            raise RuntimeError(f"{proxy.name} resumed {report['resumed']} of {count} connections")
        return Pace(report["per_second"], report["p99_millis"])
