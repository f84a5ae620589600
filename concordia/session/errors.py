"""The errors of named state, other than the log's."""

from concordia.errors import SessionError


class RegionMismatch(SessionError):
    """The registered regions are not those of the checkpoint. No array was changed."""


class MissedWrite(SessionError):
    """An immutable region changed, or a block of a paged region that is not marked dirty."""
