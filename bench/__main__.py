"""Measures Wakegate beside its peers. docs/performance.md has the method."""

import argparse
import os
import subprocess
from contextlib import nullcontext
from pathlib import Path

from bench import density, idle, load, page, scale, store, wake, work
from bench.options import Options
from bench.stage import OTHER_CORE, own_network

TABLES = {
    "load": load.measure,
    "idle": idle.measure,
    "hosts": scale.hosts,
    "workers": scale.workers,
    "flood": scale.flood,
    "store": store.measure,
    "page": page.measure,
    "wake": wake.measure,
    "work": work.measure,
    "density": density.measure,
}
WITH_DOCKER = ["store", "wake", "work", "density"]
VERSIONS = ["nginx -v", "haproxy -v", "caddy version", "traefik version", "h2load --version", "dockerd -v", "node -v"]


def describe_machine() -> str:
    cpu = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    lines = [f"{cpu.split(': ')[1]}, {os.cpu_count()} cores, Linux {os.uname().release}"]
    for command in VERSIONS:
        version = subprocess.check_output(command.split(), stderr=subprocess.STDOUT, text=True)
        lines.append(f"{command}: {version.splitlines()[0]}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer rounds and less work, for a working loop")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES, help="only these tables")
    parser.add_argument("--rows", default="", metavar="PATTERN", help="only these rows of load, idle, wake and work")
    parser.add_argument("--peers", default="", metavar="PATTERN", help="only these peers")
    parser.add_argument("--baseline", metavar="PROGRAM", help="another build of Wakegate, as one more peer")
    parser.add_argument("--chart", type=Path, default=os.environ["RIG_CHART"], help="where `load` writes its chart")
    arguments = vars(parser.parse_args())
    tables = arguments.pop("only")
    print(describe_machine(), flush=True)
    for table in tables:
        # Whatever a table starts inherits this, unless the table says otherwise.
        os.sched_setaffinity(0, {OTHER_CORE})
        with nullcontext() if table in WITH_DOCKER else own_network():
            TABLES[table](Options(**arguments))


main()
