"""Available host memory, from which the default budgets are derived."""

import re
from pathlib import Path


def get_available_memory(root: Path = Path("/")) -> int:
    """Bytes that this process could still take: the machine's, or its tightest cgroup's."""
    meminfo = (root / "proc/meminfo").read_text()
    free_byte_counts = [int(kib) * 1024 for kib in re.findall(r"MemAvailable:\s*(\d+)", meminfo)]
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, limit, usage, cache = "", "max", "current", "(?:in)?active_file"
        elif "memory" in controllers.split(","):
            mount, limit, usage = "memory", "limit_in_bytes", "usage_in_bytes"
            cache = "total_(?:in)?active_file"
        else:
            continue
        for group in (Path(path), *Path(path).parents):
            directory = root / "sys/fs/cgroup" / mount / group.relative_to("/")
            try:
                allowed = int((directory / f"memory.{limit}").read_text())
                free_byte_counts.append(allowed)
                used = int((directory / f"memory.{usage}").read_text())
                stat = (directory / "memory.stat").read_text()
            except (OSError, ValueError):  # hidden from this container, or no limit ("max")
                continue
            reclaimable = sum(map(int, re.findall(rf"^{cache} (\d+)", stat, re.MULTILINE)))
            free_byte_counts.append(allowed - used + reclaimable)
    return max(0, min(free_byte_counts))
