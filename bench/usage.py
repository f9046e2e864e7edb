"""What processes use, from /proc."""

import ctypes
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

LIBC = ctypes.CDLL(None)


@dataclass(frozen=True)
class Usage:
    pid: int
    # nginx works in a child. Wakegate's children are its sandboxes.
    with_children: bool = False

    def members(self) -> list[int]:
        children = [child for child, parent in parents().items() if parent == self.pid] if self.with_children else []
        return [self.pid, *children]

    def cpu_seconds(self) -> float:
        """Of all threads, also those that have ended."""
        return sum(time.clock_gettime(cpu_clock(pid)) for pid in self.members())

    def memory_kib(self) -> int:
        """Without program code, which does not grow with the work."""
        statuses = [Path(f"/proc/{pid}/status") for pid in self.members()]
        return sum(field(status, "RssAnon") + field(status, "RssShmem") for status in statuses)


def cpu_clock(pid: int) -> int:
    clock = ctypes.c_int()
    if LIBC.clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise ProcessLookupError(pid)
    return clock.value


def parents() -> dict[int, int]:
    found = {}
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            found[int(status.parent.name)] = field(status, "PPid")
    return found


def field(file: Path, name: str) -> int:
    """The number after a name at the start of a line."""
    return int(re.findall(rf"^{name}:?\s+(\d+)", file.read_text(), re.MULTILINE)[0])
