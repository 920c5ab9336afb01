"""The errors for anything that a user can put right."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pydantic

SKIP_HINT = "To go on without damaged episodes, set --config.data.skip_damaged=True."


class UserError(ValueError):
    """Names the file or key at fault and the remedy. The command prints it without a traceback."""


def missing_extra(need: str, extra: str) -> UserError:
    """pip adds an extra to an installed package without looking for that package, however it was installed."""
    return UserError(f'{need}. Run: pip install "visuomotor[{extra}]"')


class Damaged(UserError):
    """A fault in the data itself, which may be skipped on request. A failure to fetch the data never is."""


class NotDownloaded(UserError):
    """A dataset's description is there, and none of its episodes."""


class Interrupted(SystemExit):
    """The job stopped through no fault of its own. Its exit code is one that schedulers restart."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(code)
        self.message, self.status = message, code


class Preempted(Interrupted):
    def __init__(self, message: str) -> None:
        super().__init__(message, 128 + 15)


class HostLost(Interrupted):
    def __init__(self, host: str) -> None:
        super().__init__(f"{host} stopped answering. Run the same command to resume, on any number of hosts.", 42)


def first_fault(error: "pydantic.ValidationError", skipped: int = 0) -> str:
    """As a clause. The first `skipped` steps of its location are the caller's to tell."""
    fault = error.errors(include_input=False)[0]
    place, cause = ".".join(map(str, fault["loc"][skipped:])), fault["msg"].removeprefix("Value error, ")
    return f"{f'at {place}, ' if place else ''}{cause[:1].lower()}{cause[1:]}"
