"""Event records for tests."""


def create_events(*rows):
    return [{"time": time, "event": name, "pid": pid} for time, name, pid in rows]
