"""Health checks. A command is healthy only if each GPU has written to memory since the request."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from concordia.control import ProbeResult
from concordia.supervisor import Supervisor

PROBE_TIMEOUT = 5.0


class Health(NamedTuple):
    results: list[ProbeResult]

    @property
    def healthy(self) -> bool:
        return bool(self.results) and all(each.gpu == "ok" for each in self.results)

    @property
    def alive(self) -> bool:
        """An "unknown" result counts as alive, because the program may be starting or suspended."""
        return not any(each.gpu in ("dead", "silent") for each in self.results)


def check_health(supervisor: Supervisor | None) -> Health:
    if not supervisor:
        return Health([])
    probes = supervisor.list_health_probes()
    with ThreadPoolExecutor(len(probes) or 1, "health probe") as threads:
        probe_results = list(threads.map(lambda probe: probe.check_gpu(PROBE_TIMEOUT), probes))
    # A dead GPU often kills its process. The remaining processes must not make the result healthy.
    orphaned = [
        ProbeResult(pid, "unknown", "its server is replacing it")
        if pid in supervisor.replaced_pids
        else ProbeResult(pid, "dead", "it has died, and no other process uses its GPU")
        for pid in supervisor.list_orphaned_pids()
    ]
    return Health([*filter(None, probe_results), *orphaned])
