"""A report for each GPU fault, and for each death of a server's engine, built from events."""

from concordia.incidents.recorder import IncidentRecorder

__all__ = ["IncidentRecorder"]
