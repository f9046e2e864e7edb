"""Measures Wakegate beside its peers. docs/performance.md has the method."""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

from bench import load, peers, wake
from rig.gateway import serve


def describe_machine() -> str:
    cpu = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    commands = [["nginx", "-v"], ["haproxy", "-v"], ["h2load", "--version"], ["dockerd", "-v"], ["node", "-v"]]
    versions = [subprocess.check_output(command, stderr=subprocess.STDOUT, text=True) for command in commands]
    lines = [f"{cpu.split(': ')[1]}, {os.cpu_count()} cores, Linux {os.uname().release}"]
    return "\n".join(lines + [version.splitlines()[0] for version in versions])


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer rounds and requests, for a working loop")
    parser.add_argument("--only", choices=["load", "wake"], help="one of the two tables")
    options = parser.parse_args()
    print(describe_machine(), flush=True)
    os.sched_setaffinity(0, {peers.OTHER_CORE})

    if options.only != "wake":
        with tempfile.TemporaryDirectory() as folder, peers.all_running(Path(folder)) as proxies:
            load.measure(proxies, Path(folder), rounds=3 if options.quick else 7, scale=0.4 if options.quick else 1)
    if options.only != "load":
        # A wake is measured as users meet it, with nothing pinned.
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
        with tempfile.TemporaryDirectory() as folder, serve(Path(folder)) as gateway:
            wake.measure(gateway, thaws=30 if options.quick else 200, boots=5 if options.quick else 30)


main()
