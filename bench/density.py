"""How many sleeping Node apps fit in a GiB, by what the whole host gives up for them: the engine's share counts too."""

import os
import re
import time
from pathlib import Path

from bench.options import Options
from bench.peers import start_gateway
from bench.report import print_table
from bench.stage import new_stage
from bench.usage import field
from bench.wake import AWAKE_SECONDS, LARGE_APP, SMALL_APP, Visited

SETTLE_SECONDS = 3


def host_mib() -> tuple[float, float]:
    """Of memory in use, and of swap. The kernel's lists of free pages for each core are free memory too."""
    time.sleep(SETTLE_SECONDS)
    info, zones = Path("/proc/meminfo"), Path("/proc/zoneinfo").read_text()
    listed_kib = sum(map(int, re.findall(r"^\s+count:\s+(\d+)", zones, re.MULTILINE))) * os.sysconf("SC_PAGESIZE") >> 10
    memory = field(info, "MemTotal") - field(info, "MemAvailable") - listed_kib
    return memory / 1024, (field(info, "SwapTotal") - field(info, "SwapFree")) / 1024


def wake_once_from_swap(apps: list[Visited]) -> None:
    """So that each is measured with the pages that Wakegate then keeps warm for it."""
    for app in apps:
        app.sleep("paged_out")
        app.visit()
    time.sleep(AWAKE_SECONDS)
    for app in apps:
        app.visit(path="/touch")


def measure(options: Options) -> None:
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    count, rows = 8 if options.quick else 20, []
    for name, command in [("Small", SMALL_APP), ("With 200 MiB", LARGE_APP)]:
        with new_stage() as stage:
            gateway = start_gateway(stage, pinned=False)
            # What only the first sandbox costs is left out.
            Visited(gateway, command)
            empty = host_mib()
            apps = [Visited(gateway, command) for _ in range(count)]
            for depth in ["frozen", "paged_out", "stopped"]:
                if depth == "paged_out":
                    wake_once_from_swap(apps)
                for app in apps:
                    app.sleep(depth)
                memory, swap = ((now - before) / count for now, before in zip(host_mib(), empty, strict=True))
                fit = f"{1024 / memory:,.0f}" if memory > 1 else "Over 1,000"
                rows.append([name if depth == "frozen" else "", f"`{depth}`", f"{memory:.1f}", f"{swap:.0f}", fit])
    print_table([f"{count} Node apps", "Depth", "MiB of memory each", "MiB of swap each", "Apps in a GiB"], rows)
