"""Wall-clock times of single actions."""

import random
import statistics
import time
from collections.abc import Callable

from bench.report import percentile, print_table

# Before every sample, so that each starts on an idle machine, as a real one does.
SETTLE_SECONDS = 0.1

# Something to do beforehand, and something to time.
Case = tuple[Callable[[], object], Callable[[], object]]


def interleave(cases: dict[str, Case], count: int) -> dict[str, list[float]]:
    """Each round has an order of its own, since a sample is quicker after one that warmed the same code."""
    millis: dict[str, list[float]] = {name: [] for name in cases}
    for turn in range(count):
        for name, (prepare, timed) in random.Random(turn).sample(list(cases.items()), len(cases)):
            prepare()
            time.sleep(SETTLE_SECONDS)
            began = time.perf_counter()
            timed()
            millis[name].append((time.perf_counter() - began) * 1000)
    return millis


def print_times(what: str, millis: dict[str, list[float]]) -> list[float]:
    """Returns the medians."""
    rows = [
        [name, str(len(all)), *(f"{percentile(all, rank):.2f}" for rank in (10, 50, 99))]
        for name, all in millis.items()
    ]
    print_table([f"{what}, in ms", "Samples", "p10", "p50", "p99"], rows)
    return [statistics.median(all) for all in millis.values()]
