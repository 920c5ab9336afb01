"""The error for anything that a user can put right."""


class UserError(ValueError):
    """Names the file or key at fault and the remedy. The command prints it without a traceback."""
