"""The log's errors."""


class LogError(Exception):
    """The base of the log's errors."""


class LogFull(LogError):
    """The budget or the file system has no space. The last commit is intact."""


class LogDamaged(LogError):
    """Committed bytes are missing or wrong. The message gives the byte offset."""


class LogTooNew(LogError):
    """The log is in a format that a later release writes."""

    @classmethod
    def of(cls, subject: str, found_format: int, supported_format: int) -> "LogTooNew":
        return cls(
            f"{subject} has format {found_format}, newer than format {supported_format}, "
            "which this release of Concordia reads"
        )


class LogInUse(LogError):
    """A writer has the state directory open."""
