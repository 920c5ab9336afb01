"""The errors for anything that a user can put right."""

SKIP_HINT = "To go on without damaged episodes, set --config.data.skip_damaged=True."


class UserError(ValueError):
    """Names the file or key at fault and the remedy. The command prints it without a traceback."""


class Damaged(UserError):
    """A fault in the data itself, which may be skipped on request. A failure to fetch the data never is."""


class NotDownloaded(UserError):
    """A dataset's description is there, and none of its episodes."""
