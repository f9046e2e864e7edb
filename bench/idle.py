"""The memory of a connection that has made one request and stays open."""

import subprocess
import time

from bench.generators import Driver
from bench.options import Options
from bench.peers import RELAY, Proxy, file_origin, start_all
from bench.report import print_table, ratios, with_spread
from bench.stage import new_stage

# Time for allocators and garbage collectors to give memory back.
SETTLE_SECONDS = 2


def kib_each(proxy: Proxy, load: str, count: int) -> float:
    Driver("full", 16)(proxy, 320)
    before = proxy.usage.memory_kib()
    command = Driver(load, 16).command(proxy, count)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        if driver.stdout and driver.stdout.readline():
            time.sleep(SETTLE_SECONDS)
        grown = proxy.usage.memory_kib() - before
    if driver.returncode:
        raise RuntimeError(f"{proxy.name} did not hold {count} connections")
    return grown / count


def measure(options: Options) -> None:
    count, table = 2000 if options.quick else 10_000, []
    for protocol in filter(options.wants_row, ["h1", "h2"]):
        kib: dict[str, list[float]] = {}
        for _ in range(1 if options.quick else 3):
            # Afresh, or a proxy would reuse the memory of the round before.
            with new_stage() as stage:
                for proxy in start_all(stage, file_origin, options):
                    if proxy.name != RELAY:
                        kib.setdefault(proxy.name, []).append(kib_each(proxy, f"idle-{protocol}", count))
        first = next(iter(kib.values()))
        for index, (name, own) in enumerate(kib.items()):
            times = with_spread(ratios(own, first), 2) if index else ""
            table.append(["" if index else f"{count:,} over {protocol}", name, with_spread(own, 1), times])
    print_table(["Idle connections", "Proxy", "KiB each", "Times the first"], table)
