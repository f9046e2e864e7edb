"""A server with very many stopped sandboxes."""

import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from bench.options import Options
from bench.peers import PASSWORD
from bench.report import print_table, with_spread
from bench.stage import new_stage
from bench.usage import Usage
from rig.gateway import serve

IDLE_SECONDS = 3


def multiply(database: Path, count: int) -> None:
    """Copies the one stored sandbox, since making each through the API would take an hour."""
    changed = {"id": "'sbx_' || lower(hex(randomblob(16)))", "created_at": "created_at - n"}
    with closing(sqlite3.connect(database)) as store, store:
        columns = ", ".join(changed.get(name, name) for _, name, *_ in store.execute("PRAGMA table_info(sandboxes)"))
        store.execute(
            f"WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {count - 1}) "
            f"INSERT INTO sandboxes SELECT {columns} FROM sandboxes, copies"
        )


def start_once(folder: Path, count: int, empty_kib: int) -> dict[str, float]:
    began = time.perf_counter()
    with serve(folder, destroy=False) as gateway:
        figures, usage = {"Ready after, s": time.perf_counter() - began}, Usage(gateway.pid)
        for name, query in [
            ("first list page", ""),
            ("last list page", f"?page={count // 20}"),
            ("list page of one class", "?lifecycle=workspace"),
        ]:
            began = time.perf_counter()
            page = gateway.api("GET", query)
            figures[f"The {name}, ms"] = (time.perf_counter() - began) * 1000
            if (len(page["sandboxes"]), page["pagination"]["count"]) != (20, count):
                raise RuntimeError(f"the {name} is wrong")
        before = usage.cpu_seconds()
        time.sleep(IDLE_SECONDS)
        figures["CPU while idle, ms a second"] = (usage.cpu_seconds() - before) / IDLE_SECONDS * 1000
        figures["Memory for each, KiB"] = (usage.memory_kib() - empty_kib) / count
    return figures


def measure(options: Options) -> None:
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    count = 100_000
    with new_stage() as stage:
        with serve(stage.folder, destroy=False) as gateway:
            empty_kib = Usage(gateway.pid).memory_kib()
            fields = {"image": "rig-node", "command": "sleep 1000", "env": {"NODE_ENV": "development"}}
            preview = gateway.create(ports=[3000], preview_password=PASSWORD, **fields)
            preview.act("sleep", depth="stopped")
        multiply(gateway.state / "wakegate.db", count)
        rounds = [start_once(stage.folder, count, empty_kib) for _ in range(options.rounds)]
    rows = [[name, with_spread([figures[name] for figures in rounds], 2)] for name in rounds[0]]
    print_table([f"With {count:,} stopped sandboxes", "Figure"], rows)
