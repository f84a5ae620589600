"""Exceptions that several layers raise."""


class RequestRejectedError(Exception):
    """A request was not carried out. The message tells the user why."""


class SessionError(Exception):
    """The session cannot do this now. The log is as it was."""
