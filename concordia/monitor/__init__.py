"""What concordia-run serves over HTTP with CONCORDIA_METRICS. Nothing else imports this."""

from concordia.monitor.server import Monitor

__all__ = ["Monitor"]
