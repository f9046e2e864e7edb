"""Figures as Markdown."""

import math
import statistics
from collections.abc import Sequence


def percentile(values: Sequence[float], rank: int) -> float:
    return sorted(values)[math.ceil(len(values) * rank / 100) - 1]


def with_spread(values: Sequence[float], decimals: int) -> str:
    """The median, then the lowest and the highest."""
    median, low, high = (f"{value:.{decimals}f}" for value in (statistics.median(values), min(values), max(values)))
    return f"{median} ({low}–{high})"


def print_table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print()
    for row in [head, ["---"] * len(head), *rows]:
        print(f"| {' | '.join(row)} |", flush=True)


def ratios(these: Sequence[float], those: Sequence[float]) -> list[float]:
    """Within each round."""
    return [this / that for this, that in zip(these, those, strict=True)]
