"""What the command line asks for."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

Subject = TypeVar("Subject")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Options:
    quick: bool
    rows: str
    peers: str
    baseline: str | None
    chart: Path

    @property
    def rounds(self) -> int:
        return 5 if self.quick else 7

    def wants_row(self, name: str) -> bool:
        return bool(re.search(self.rows, name, re.IGNORECASE))

    def wants_peer(self, name: str) -> bool:
        return bool(re.search(self.peers, name, re.IGNORECASE))

    def interleave(self, subjects: Sequence[Subject], measure: Callable[[Subject], Result]) -> list[list[Result]]:
        """Each subject's results. Each round starts with another subject, so that none always runs first."""
        results: list[list[Result]] = [[] for _ in subjects]
        for turn in range(self.rounds):
            for step in range(len(subjects)):
                index = (turn + step) % len(subjects)
                results[index].append(measure(subjects[index]))
        return results
