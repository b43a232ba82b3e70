"""What a grammar process has used, as Linux reports it."""

import os
from pathlib import Path
from typing import NamedTuple


class ProcessUsage(NamedTuple):
    cpu_s: float = 0.0
    resident_bytes: int = 0


def usage_of(pid: int | None) -> ProcessUsage:
    """All zero if the process has not started or has ended, or if this is not Linux."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return ProcessUsage()
    user, system, pages = int(fields[11]), int(fields[12]), int(fields[21])
    return ProcessUsage(
        (user + system) / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE")
    )
