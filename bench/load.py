"""What a request costs each proxy."""

import re
import statistics
import subprocess
from dataclasses import dataclass
from pathlib import Path

from bench.peers import SIZES, Proxy
from bench.report import percentile, print_table, with_spread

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
H1 = "--h1 --clients 64"
H2 = "--clients 8 --max-concurrent-streams 16"


@dataclass(frozen=True)
class Work:
    name: str
    options: str
    file: str
    requests: int


@dataclass(frozen=True)
class Sample:
    cpu_micros: float
    per_second: float
    p99_millis: float


ROWS = [
    Work("h1 1 KiB", H1, "1k", 100_000),
    Work("h2 1 KiB", H2, "1k", 100_000),
    Work("h1 32 KiB", H1, "32k", 40_000),
    Work("h2 32 KiB", H2, "32k", 40_000),
    Work("h1 1 MiB", "--h1 --clients 8", "1m", 2_000),
]


def run(proxy: Proxy, work: Work, requests: int, log: Path) -> Sample:
    """Fails unless every response is a 200, and their lengths add up."""
    origin = f"https://{proxy.host}:{proxy.port}"
    headers = [*BROWSER_HEADERS, f"referer: {origin}/", f"cookie: theme=dark; {proxy.cookie}"]
    command = ["h2load", *work.options.split(), f"--requests={requests}", f"--log-file={log}"]
    command += ["--tls13-ciphers=TLS_AES_128_GCM_SHA256", f"--connect-to=127.0.0.1:{proxy.port}"]
    command += [*(f"--header={header}" for header in headers), f"{origin}/{work.file}"]
    log.unlink(missing_ok=True)

    before = proxy.cpu_seconds()
    output = subprocess.run(command, check=True, capture_output=True, text=True, timeout=300).stdout
    cpu = proxy.cpu_seconds() - before

    responses = [line.split() for line in log.read_text().splitlines()]
    rate = re.search(r"([\d.]+) req/s", output)
    whole = f"({requests * SIZES[work.file]}) data" in output
    if not rate or not whole or [status for _, status, _ in responses] != ["200"] * requests:
        raise RuntimeError(f"{proxy.name} failed at {work.name}:\n{output}")
    p99 = percentile([int(micros) for *_, micros in responses], 99) / 1000
    return Sample(cpu / requests * 1e6, float(rate[1]), p99)


def measure(proxies: list[Proxy], folder: Path, rounds: int, scale: float) -> None:
    table = []
    for work in ROWS:
        requests = int(work.requests * scale)
        samples: dict[Proxy, list[Sample]] = {proxy: [] for proxy in proxies}
        for proxy in proxies:
            run(proxy, work, requests // 10, folder / "warm-up.log")
        for turn in range(rounds):
            # Each round starts with another proxy, so that none always follows the same one.
            first = turn % len(proxies)
            for proxy in proxies[first:] + proxies[:first]:
                samples[proxy].append(run(proxy, work, requests, folder / "requests.log"))
        for proxy, own in samples.items():
            ratios = [
                theirs.cpu_micros / ours.cpu_micros for theirs, ours in zip(own, samples[proxies[0]], strict=True)
            ]
            table.append(
                [
                    work.name if proxy is proxies[0] else "",
                    proxy.name,
                    with_spread([sample.cpu_micros for sample in own], 1),
                    "" if proxy is proxies[0] else with_spread(ratios, 2),
                    f"{statistics.median(sample.per_second for sample in own):,.0f}",
                    f"{statistics.median(sample.p99_millis for sample in own):.1f}",
                ]
            )
    print_table(["Work", "Proxy", "CPU µs a request", "Times Wakegate's", "Requests/s", "p99 ms"], table)
