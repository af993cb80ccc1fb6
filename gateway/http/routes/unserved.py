"""Says why a request reached no route: its method, its client's base URL, or an API we lack."""

import re
from collections.abc import Sequence

from starlette.routing import compile_path

from endstop.contract.errors import BadRequest, NotFound
from endstop.gateway.http.routes.route import Route

_OTHER_OPERATIONS = re.compile(
    r"GET /v1/chat/completions|POST /v1/responses/compact|DELETE /v1/models/.+"
)
"""OpenAI's operations whose paths match one of our routes. Their methods are no mistake."""
_LONGEST_PATH = 200


class WrongMethod(BadRequest):
    status = 405

    def __init__(self, path: str, method: str, allowed: str) -> None:
        super().__init__(f"{path} takes {allowed}, not {method}.")
        self.allowed = allowed


class Unserved:
    def __init__(self, served: Sequence[Route], root_path: str) -> None:
        self._methods = [(compile_path(route.path)[0], route.method) for route in served]
        self._methods.append((compile_path("/openapi.json")[0], "GET"))  # FastAPI adds this route.
        self._post_paths = [route.path for route in served if route.method == "POST"]
        self._base = f"{root_path}/v1"

    def error(self, method: str, path: str) -> BadRequest:
        """`path` is without `--root-path`."""
        shown = path[:_LONGEST_PATH]
        allowed = [each for pattern, each in self._methods if pattern.match(path)]
        if allowed and not _OTHER_OPERATIONS.fullmatch(f"{method} {path}"):
            return WrongMethod(shown, method, ", ".join(allowed + ["HEAD"] * ("GET" in allowed)))
        if hint := self._base_url_hint(path):
            return NotFound(f"There is no route {shown}. {hint} /docs lists the routes.")
        return NotFound(f"Endstop doesn't serve {method} {shown}. /docs lists what it serves.")

    def _base_url_hint(self, path: str) -> str | None:
        """What to change, if the path shows that the client's base URL is wrong."""
        if not path.startswith("/v1/"):
            if path.endswith(("/messages", "/messages/count_tokens")):
                return (
                    f"The base URL of Vercel's Anthropic provider ends in {self._base}, "
                    "and that of Anthropic's own client stops before the /v1."
                )
            return f"An OpenAI client's base URL ends in {self._base}."
        # A base URL may be a route's whole address, which puts one path after another.
        for end in ("/v1", *self._post_paths):
            if path.startswith(f"{end}/v1/"):
                return f"Anthropic's client adds /v1 itself, so take {end} off its base URL."
        for end in self._post_paths:
            if path.startswith(end) and f"/v1{path.removeprefix(end)}" in self._post_paths:
                return f"The client's base URL must end in {self._base}, and not in {end}."
        return None
