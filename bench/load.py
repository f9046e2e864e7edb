"""What a request, a message or a connection costs each proxy."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from bench import chart
from bench.generators import Driver, H2load, Pace
from bench.options import Options
from bench.peers import RELAY, Origin, Proxy, app_origin, file_origin, start_all
from bench.report import print_table, ratios, with_spread
from bench.stage import new_stage


@dataclass(frozen=True)
class Work:
    name: str
    origin: Origin
    generator: H2load | Driver
    # The least that is worth a run. A run is as many times this as fit its time.
    batch: int
    suits_relay: bool = True


@dataclass(frozen=True)
class Sample:
    cpu_micros: float
    pace: Pace


ROWS = [
    Work("h1 1 KiB", file_origin, H2load(64, None, "1k"), 6400),
    Work("h2 1 KiB", file_origin, H2load(8, 16, "1k"), 6400, suits_relay=False),
    Work("h1 32 KiB", file_origin, H2load(64, None, "32k"), 3200),
    Work("h2 32 KiB", file_origin, H2load(8, 16, "32k"), 3200, suits_relay=False),
    Work("h1 1 MiB down", file_origin, H2load(8, None, "1m"), 200),
    Work("h2 1 MiB down", file_origin, H2load(4, 2, "1m"), 200, suits_relay=False),
    Work("New TLS, full", file_origin, Driver("full", 16), 320, suits_relay=False),
    Work("New TLS, resumed", file_origin, Driver("resumed", 16), 320, suits_relay=False),
    Work("h1 1 MiB up", app_origin, H2load(8, None, "1k", upload=True), 200),
    Work("h2 1 MiB up", app_origin, H2load(4, 2, "1k", upload=True), 200, suits_relay=False),
    Work("WebSocket echo", app_origin, Driver("echo", 64), 12_800),
]


def sample(work: Work, proxy: Proxy, count: int) -> Sample:
    before = proxy.usage.cpu_seconds()
    pace = work.generator(proxy, count)
    return Sample((proxy.usage.cpu_seconds() - before) / count * 1e6, pace)


def compare(work: Work, proxies: Sequence[Proxy], options: Options) -> dict[str, list[Sample]]:
    """A warm-up finds out how much work fills a run, so that slow proxies take no longer than fast ones."""
    seconds = 0.3 if options.quick else 0.6
    rates = [max(work.generator(proxy, work.batch).per_second for _ in range(2)) for proxy in proxies]
    batches = [round(rate * seconds / work.batch) for rate in rates]
    runs = [partial(sample, work, proxy, max(1, n) * work.batch) for proxy, n in zip(proxies, batches, strict=True)]
    return dict(zip((proxy.name for proxy in proxies), options.interleave(runs, lambda run: run()), strict=True))


def print_comparisons(results: dict[str, dict[str, list[Sample]]]) -> None:
    table = []
    for work, samples in results.items():
        first = [sample.cpu_micros for sample in next(iter(samples.values()))]
        for index, (proxy, own) in enumerate(samples.items()):
            micros = [sample.cpu_micros for sample in own]
            table.append(
                [
                    "" if index else work,
                    proxy,
                    with_spread(micros, 1 if max(micros) < 100 else 0),
                    with_spread(ratios(micros, first), 2) if index else "",
                    f"{statistics.median(sample.pace.per_second for sample in own):,.0f}",
                    f"{statistics.median(sample.pace.p99_millis for sample in own):.1f}",
                ]
            )
    print_table(["Work", "Proxy", "CPU µs each", "Times the first", "A second", "p99 ms"], table)


def measure(options: Options) -> None:
    results = {}
    for origin in [file_origin, app_origin]:
        if rows := [work for work in ROWS if work.origin is origin and options.wants_row(work.name)]:
            with new_stage() as stage:
                proxies = start_all(stage, origin, options)
                for work in rows:
                    suited = [proxy for proxy in proxies if work.suits_relay or proxy.name != RELAY]
                    results[work.name] = compare(work, suited, options)
    print_comparisons(results)
    micros = {
        work: {proxy: [sample.cpu_micros for sample in own] for proxy, own in samples.items()}
        for work, samples in results.items()
    }
    options.chart.write_text(chart.draw(micros))
