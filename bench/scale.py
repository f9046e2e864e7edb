"""Wakegate beside itself: with more hosts, with more workers, and under a flood of wrong passwords."""

import os
import subprocess
import urllib.parse
from dataclasses import replace

from bench import load
from bench.generators import Driver
from bench.options import Options
from bench.peers import PASSWORD, Host, app_origin, behind, file_origin, start_gateway
from bench.report import print_table, ratios, with_spread
from bench.stage import OTHER_CORE, PORTS, new_stage, on_core, own_program
from rig.net import wait_until

PORTS_EACH = 5
GUESSED_SANDBOXES = 20


def hosts(options: Options) -> None:
    """With as many connections either way, since a browser has its own for each host."""
    count = 100 if options.quick else 1000
    with new_stage() as stage:
        gateway, every = start_gateway(stage), list[Host]()
        while len(every) < count:
            ports = [next(PORTS) for _ in range(PORTS_EACH)]
            proxy = behind(gateway, [*on_core(OTHER_CORE), own_program("app"), *map(str, ports)], ports)
            every += proxy.hosts
        both = [replace(proxy, name="1 host", hosts=every[:1]), replace(proxy, name=f"{count:,} hosts", hosts=every)]
        work = load.Work(f"h1 1 KiB, {count:,} connections", app_origin, Driver("requests", count), count * 200)
        load.print_comparisons({work.name: load.compare(work, both, options)})


def workers(options: Options) -> None:
    """Nothing is pinned, so the workers share the cores with the generator and the origin."""
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    with new_stage() as stage:
        both = []
        for count, name in [(1, "1 worker"), (2, "2 workers")]:
            gateway, port = start_gateway(stage, pinned=False, settings=f"gateway.workers = {count}"), next(PORTS)
            both.append(behind(gateway, file_origin(stage, port), [port], name))
        rows = [work for work in load.ROWS if work.name in ("h1 1 KiB", "h2 1 KiB", "New TLS, full")]
        load.print_comparisons({work.name: load.compare(work, both, options) for work in rows})


def flood(options: Options) -> None:
    """Nobody has signed in to the guessed sandboxes, so each guess costs a hash, and hashing never pauses."""
    visitors, requests = Driver("requests", 32, pause_ms=5), 32 * (200 if options.quick else 600)
    guessers = Driver("guesses", 200, path="/__wakegate/login", pause_ms=100)
    with new_stage() as stage:
        gateway, port = start_gateway(stage), next(PORTS)
        proxy = behind(gateway, on_core(OTHER_CORE) + file_origin(stage, port), [port])
        fields = {"backend": "process", "ports": [port], "preview_password": PASSWORD}
        urls = [gateway.create(**fields).url for _ in range(GUESSED_SANDBOXES)]
        guessed = replace(proxy, hosts=[Host(urllib.parse.urlsplit(url).hostname or "", "none=") for url in urls])

        def p99(flooded: bool) -> float:
            if not flooded:
                return visitors(proxy, requests).p99_millis
            idle = proxy.usage.cpu_seconds()
            with subprocess.Popen(guessers.command(guessed, 200_000)) as guessing:
                try:
                    wait_until(lambda: proxy.usage.cpu_seconds() > idle + 0.5, "the flood keeps the gateway busy")
                    millis = visitors(proxy, requests).p99_millis
                    if guessing.poll() is not None:
                        raise RuntimeError("the flood ended early")
                finally:
                    guessing.terminate()
            return millis

        calm, flooded = options.interleave([False, True], p99)
    row = [with_spread(values, 2) for values in (calm, flooded, ratios(flooded, calm))]
    print_table(["Signed-in p99 in ms, calm", "In a flood of wrong passwords", "Ratio"], [row])
