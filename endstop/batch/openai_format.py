"""The operation in which each row is a whole request, in the format of OpenAI's Batch API."""

import json

from endstop.batch import exact_numbers
from endstop.batch.answers import CHAT, COMPLETIONS, RESPONSES, Answer, Send
from endstop.batch.inputs.rows import InputRow
from endstop.batch.operations import Line, Outcome
from endstop.batch.prompts import Cells
from endstop.contract.errors import BadRequest, EndstopError

_ROUTES = (CHAT, COMPLETIONS, RESPONSES)
_BATCH_ID = "batch_req_"


class OpenAIBatch:
    columns = ("custom_id", "url", "body")

    async def ask(self, cells: Cells, send: Send) -> Outcome:
        # Azure's files leave out the /v1.
        route, body = "/v1" + str(cells["url"]).removeprefix("/v1"), cells["body"]
        if route not in _ROUTES:
            return BadRequest(f"`url` must be {' or '.join(_ROUTES)}.", "url", "invalid_url")
        if cells.get("method", "POST") != "POST":
            return BadRequest("`method` must be POST.", "method", "invalid_method")
        if not isinstance(body, dict) or body.get("stream"):
            message = "`body` must be an object, and can't set `stream`."
            return BadRequest(message, "body", "invalid_body")
        # A cell holds a long number as a Decimal, which a server would read as a float.
        return await send(route, json.loads(exact_numbers.dumps(body)))

    def line(self, row: InputRow, outcome: Outcome) -> Line:
        """`error` is only for a row that was never sent. An HTTP error is in `response`."""
        name = f"{_BATCH_ID}{row.number}"
        line: Line = {"id": name, "custom_id": row.cells.get("custom_id")}
        if isinstance(outcome, EndstopError):
            return line | {"response": None, "error": outcome.as_json()}
        assert isinstance(outcome, Answer)
        response = {"status_code": outcome.status, "request_id": name, "body": outcome.body}
        return line | {"response": response, "error": None}

    def row_of(self, line: Line) -> int:
        return int(line["id"].removeprefix(_BATCH_ID))

    def error_in(self, line: Line) -> str | None:
        response = line["response"]
        if response and response["status_code"] == 200:
            return None
        error = (response["body"] if response else line)["error"]
        return str(error.get("message") if isinstance(error, dict) else error)

    def revised(self, line: Line) -> Line:
        return line
