"""Endstop's exceptions. Each class has the HTTP status that the gateway returns for it."""

from typing import ClassVar


class EndstopError(Exception):
    """A failure whose message names the cause and is fit to show to the caller."""

    status: ClassVar[int] = 500
    type: ClassVar[str] = "server_error"

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code

    def as_json(self) -> dict[str, str | None]:
        return {"message": self.message, "type": self.type, "param": self.param, "code": self.code}


class BadRequest(EndstopError):
    status = 400
    type = "invalid_request_error"


class NotFound(BadRequest):
    status = 404


class TooLarge(BadRequest):
    status = 413


class Unsatisfied(BadRequest):
    """No attempt at a reply passed the final check against the caller's schema."""

    status = 422


class Overloaded(EndstopError):
    status = 429
    type = "rate_limit_error"


class Unavailable(EndstopError):
    status = 503


class BadGateway(EndstopError):
    status = 502


class TimedOut(EndstopError):
    status = 504


class StartupError(EndstopError):
    """The server can't start. The command line prints the message as one line."""


class Unservable(StartupError):
    """The worker can't run this checkpoint or flag exactly, though another server might."""
