"""Collects each incident's events, and writes its report off the recovery's path."""

import json
import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from concordia.events import Events, print_message
from concordia.incidents.incident import Incident
from concordia.incidents.xids import XidListener

FORMAT_VERSION = 1
MAX_REPORT_COUNT = 1000

# An adapter's events come by another socket, and an Xid by NVML, so both can follow the outcome.
_REPORT_DELAY_SECONDS = 0.25
_XID_LEAD_SECONDS = 5.0  # the driver logs an Xid before a call returns the error
_FILE_PATTERN = "incident-*.json"
_MERGED_FIELDS = (
    *("request_count", "request_ids", "restored_bytes", "damaged_block_count"),
    *("kernel", "reason"),
)


class IncidentRecorder:
    """With no `directory` it only emits the summaries."""

    def __init__(self, directory: Path | None, events: Events) -> None:
        self._directory, self._events = directory, events
        self._lock, self._report_lock = threading.Lock(), threading.Lock()
        self._latest: dict[int | None, Incident] = {}  # by pid, until it is reported
        self._unreported: list[Incident] = []
        self._step_retry_pids: set[int | None] = set()
        self._xid_listener: XidListener | None = None
        events.listeners.append(self._observe_event)

    def flush(self) -> None:
        """Reports every incident now, with or without an outcome."""
        with self._lock:
            incidents = list(self._unreported)
        for incident in incidents:
            self._report_incident(incident)
        with self._report_lock:  # a timer may be writing one
            pass

    def _observe_event(self, record: Mapping[str, Any]) -> None:
        pid = record["pid"]
        with self._lock:
            match record:
                case {"event": "protected"} if not self._xid_listener:
                    self._xid_listener = XidListener()
                case {"event": "level", "level": "step retry"}:
                    self._step_retry_pids.add(pid)
                case {"event": "level"}:
                    self._step_retry_pids.discard(pid)
                case {"event": "fault" | "server_engine_died"}:
                    self._open_incident(record)
                case _:
                    for each in record.get("worker_pids", [pid]):
                        if incident := self._latest.get(each):
                            self._update_incident(incident, record)

    def _open_incident(self, record: Mapping[str, Any]) -> None:
        if (previous := self._latest.get(record["pid"])) and previous.outcome == "unknown":
            previous.reason = "another fault came first"
            self._schedule_report(previous)
        names = ("time", "pid", "error", "call", "exit_code", "injected", "gpu", *_MERGED_FIELDS)
        incident = Incident(**{name: record[name] for name in names if name in record})
        self._latest[incident.pid] = incident
        self._unreported.append(incident)

    def _update_incident(self, incident: Incident, record: Mapping[str, Any]) -> None:
        match event := record["event"]:
            case "isolated":
                incident.isolated_request_id = record["request_id"]
                return
            case "interrupted" | "recovered" | "retried" | "refused":
                pass
            case "server_engine_restarted" | "server_engine_lost":
                pass
            case _:
                return
        for name in _MERGED_FIELDS:
            # `retried` and `server_engine_restarted` also count requests that were not in flight.
            if name in record and (name != "request_count" or event == "interrupted"):
                setattr(incident, name, record[name])
        if "total_ms" in record:
            incident.total_ms = round((incident.total_ms or 0) + record["total_ms"], 3)
        match event:
            case "interrupted":
                return
            case "recovered" if incident.pid in self._step_retry_pids:
                return
            case "recovered" | "retried":
                incident.outcome = "recovered"
            case "refused":
                incident.outcome = "refused"
            case "server_engine_restarted":
                incident.outcome = "restarted"
            case "server_engine_lost":
                incident.outcome = "lost"
        self._schedule_report(incident)

    def _schedule_report(self, incident: Incident) -> None:
        timer = threading.Timer(_REPORT_DELAY_SECONDS, self._report_incident, [incident])
        timer.daemon = True
        with suppress(RuntimeError):  # with no thread to spare, `flush` reports it
            timer.start()

    def _report_incident(self, incident: Incident) -> None:
        with self._report_lock:
            with self._lock:
                if not any(each is incident for each in self._unreported):
                    return
                self._unreported = [each for each in self._unreported if each is not incident]
                if self._latest.get(incident.pid) is incident:
                    del self._latest[incident.pid]
            if self._xid_listener and incident.gpu:
                start_time = incident.time - _XID_LEAD_SECONDS
                incident.xids = self._xid_listener.take_xids(incident.gpu, start_time)
            summary = incident.summarize()
            path = self._write_report(incident, summary)
            self._events.emit("incident", incident.pid, summary=summary, path=path)

    def _write_report(self, incident: Incident, summary: str) -> str | None:
        if not (directory := self._directory):
            return None
        timestamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(incident.time))
        microseconds = int(incident.time % 1 * 1e6)
        path = directory / f"incident-{timestamp}.{microseconds:06}Z-{incident.pid}.json"
        report = {"format": FORMAT_VERSION, "summary": summary, "host": os.uname().nodename}
        partial_path = path.with_suffix(".partial")
        try:
            directory.mkdir(0o700, parents=True, exist_ok=True)
            partial_path.write_text(json.dumps(report | asdict(incident), indent=2) + "\n")
            partial_path.replace(path)
            for old_path in sorted(directory.glob(_FILE_PATTERN))[:-MAX_REPORT_COUNT]:
                old_path.unlink(missing_ok=True)
        except OSError as error:
            with suppress(OSError):
                partial_path.unlink()
            print_message(f"CONCORDIA_INCIDENT_DIR: cannot write to {directory}: {error.strerror}")
            return None
        return str(path)
