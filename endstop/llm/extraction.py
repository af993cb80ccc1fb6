"""`extract`, which asks for each text's values as a bulk job does, and returns instances."""

import asyncio
import re
from collections.abc import Callable
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from PIL.Image import Image

from endstop.batch.answers import Answer, Send
from endstop.batch.asking import Extracted, ask
from endstop.batch.class_replies import ReplyClass
from endstop.batch.images.blindness import BlindAsker
from endstop.batch.inputs.documents.image_files import from_pil
from endstop.batch.inputs.documents.reading import read_document, require_readers
from endstop.batch.inputs.scans import DocumentContent
from endstop.batch.inputs.stamps import StampedFile, printable, unreadable
from endstop.batch.operations import Asker, Outcome
from endstop.batch.prompts import DEFAULT_PROMPT, Cells, RowPrompt, RowTemplate
from endstop.config.settings import ServeSettings
from endstop.contract.errors import BadRequest, EndstopError
from endstop.gateway.protocol.request_bodies import ChatBody
from endstop.llm.arguments import Fields, checked, has_quotes, plain, refuse_unknown
from endstop.llm.callers import Caller
from endstop.llm.calls import error_of
from endstop.llm.items import describe

T = TypeVar("T")
Blindness = Callable[[], str | None]
"""Says why the model can't see, or returns None. It is called once the model has loaded."""

_TEXT = "{text}"
_NEEDS_REVIEW = {"review", "overruled", "conflict"}
_FLAG = re.compile(r"(?<![^\s(])--([a-z][a-z-]*)")
_REFUSED = {
    name: reason
    for reason, names in {
        "it returns one instance for each text, and no more of the reply": (
            "n stream stream_options echo logprobs top_logprobs"
        ),
        "it makes the chat from `system`, `prompt` and the text": "messages continue_final_message",
        "each text quotes from itself": "structured_outputs.source",
        "the class or the task is the constraint": (
            "tools tool_choice parallel_tool_calls response_format guided_json guided_regex "
            "guided_choice guided_grammar structural_tag json_schema regex ebnf grammar format "
            "structured_outputs.json structured_outputs.regex structured_outputs.choice "
            "structured_outputs.grammar structured_outputs.json_object "
            "structured_outputs.structural_tag"
        ),
    }.items()
    for name in names.split()
}
_ARGUMENTS = [*ChatBody.model_fields, "prompt", "system", "report", "task"]


class WithReport(NamedTuple, Generic[T]):
    """What `extract` returns for a text with `report=True`."""

    value: T
    fields: list[dict[str, Any]]
    """Each scalar's `pointer` and `confidence`, and a quote's `span` in the text."""

    @property
    def review(self) -> list[str]:
        """The pointers of the values that a person should check, as in a bulk job's lines."""
        closed = [each["pointer"] for each in self.fields if "closed" in each]
        flagged = [each["pointer"] for each in self.fields if each.keys() & _NEEDS_REVIEW]
        return list(dict.fromkeys(closed + flagged))


class ExtractMethod:
    param, noun = "texts", "text"

    def __init__(
        self, prompt: RowPrompt, parse: Callable[[str], Any], report: bool, blindness: Blindness
    ) -> None:
        self._prompt, self._parse, self._report = prompt, parse, report
        self._blindness = blindness

    def is_part(self, first: Any) -> bool:
        return False

    def read(self, item: Any, name: str) -> Cells:
        column = self._prompt.prompt.columns[0]
        if isinstance(item, PathLike):
            return {column: StampedFile.of(Path(item).expanduser())}
        if isinstance(item, Image):
            try:  # The pixels are copied now, since a generator may close an image that it yielded.
                return {column: from_pil(item, name)}
            except (OSError, ValueError) as error:
                message = f"{name}: {unreadable(error).message}"
                raise BadRequest(message, self.param, "unreadable_row") from None
        if not isinstance(item, str):
            message = f"{name} is {describe(item)}. Give a string, a Path or a PIL image."
            raise BadRequest(message, self.param, "unreadable_row")
        if not item.strip():
            raise BadRequest(f"{name} is empty.", self.param, "empty_row")
        return plain({column: item})

    @cached_property
    def _asker(self) -> Asker:
        asker, blindness = partial(ask, self._prompt), self._blindness()
        return BlindAsker(asker, blindness) if blindness else asker

    async def ask(self, cells: Cells, send: Send) -> Outcome:
        files = {name: cell for name, cell in cells.items() if isinstance(cell, StampedFile)}
        try:
            read = {name: await asyncio.to_thread(_document, file) for name, file in files.items()}
        except BadRequest as error:
            return Answer.of(error)
        return await self._asker({**cells, **read}, send)

    async def result(self, outcome: Outcome, caller: Caller) -> Any:
        if not isinstance(outcome, Extracted):
            answer = Answer.of(outcome) if isinstance(outcome, EndstopError) else outcome
            raise error_of(answer, _in_pythons_words)
        value = await caller.compute(partial(self._parse, outcome.text))
        if not self._report:
            return value
        return WithReport(value, _reports(outcome, len(self._prompt.prompt.columns)))


class ClassExtraction(ExtractMethod):
    def __init__(
        self,
        kind: Any,
        prompt: str | None,
        system: str | None,
        report: bool,
        fields: Fields,
        blindness: Blindness,
    ) -> None:
        for name, text in (("prompt", prompt), ("system", system)):
            if not isinstance(text, str | None):
                raise BadRequest(f"{name} is {describe(text)}. Give a string.", name)
        words, reply_class = plain({"prompt": prompt, "system": system}), ReplyClass(kind)
        fields = request_fields(
            fields, {"temperature": 0, "guided_json": reply_class.schema}, report
        )
        row_prompt = RowPrompt(
            prompt=_template(words["prompt"]),
            source=None,
            system=words["system"],
            fields=fields,
            quotes=has_quotes(fields["guided_json"]),
            schema=fields["guided_json"],
        )
        super().__init__(row_prompt, reply_class.validate, report, blindness)


def _document(file: StampedFile) -> DocumentContent:
    name = printable(file.name)
    try:
        require_readers([Path(file.name)])
        return read_document(file, name, None)
    except BadRequest as error:
        raise BadRequest(f"{name}: {error.message}", "texts", "unreadable_row") from None


def request_fields(given: Fields, defaults: Fields, report: bool) -> Fields:
    refuse_unknown(given, "extract", _ARGUMENTS)
    given = {name: value for name, value in given.items() if value is not None}
    options = given.get("structured_outputs", {})
    if not isinstance(options, dict):
        raise BadRequest("structured_outputs must be a dict.", "structured_outputs")
    options = {name: value for name, value in options.items() if value is not None}
    nested = {f"structured_outputs.{name}": value for name, value in options.items()}
    for name, value in (given | nested).items():
        field = ChatBody.model_fields.get(name)
        if name in _REFUSED and not (field and value == field.default):
            message = f"extract can't take {name}, since {_REFUSED[name]}."
            raise BadRequest(message, name, "unsupported_parameter")
    options = {"field_report": True} | ({} if report else {"max_enum_options": 0}) | options
    if report and options["field_report"] is False:
        raise BadRequest("report=True needs field_report.", "structured_outputs.field_report")
    return checked(defaults | given | {"structured_outputs": options}, ChatBody)


def _template(prompt: str | None) -> RowTemplate:
    """Only `{text}` is filled in. Other braces, as in an example of JSON, are sent as written."""
    if not prompt:
        return RowTemplate(DEFAULT_PROMPT)
    if _TEXT not in prompt:
        if other := re.search(r"\{\s*[^\W\d]\w*\s*\}", prompt):
            message = f"prompt has {other[0]}, but only {_TEXT} is filled in. Say where that goes."
            raise BadRequest(message, "prompt")
        prompt = f"{_TEXT}\n\n{prompt}"
    return RowTemplate(_TEXT.join(re.sub("[{}]", r"\g<0>\g<0>", s) for s in prompt.split(_TEXT)))


def _reports(outcome: Extracted, columns: int) -> list[dict[str, Any]]:
    """Names a quote's column only if there are several, and marks what closing cut or filled."""
    left_out = {"message"} if columns > 1 else {"message", "column"}
    closed = dict.fromkeys(outcome.closed_fields)
    reported = {each["pointer"] for each in outcome.fields}
    filled = [{"pointer": each, "confidence": None} for each in closed if each not in reported]
    return [
        {key: value for key, value in each.items() if key not in left_out}
        | ({"closed": True} if each["pointer"] in closed else {})
        for each in (*outcome.fields, *filled)
    ]


def _in_pythons_words(message: str) -> str:
    def argument(flag: re.Match[str]) -> str:
        name = flag[1].replace("-", "_")
        is_ours = name in ChatBody.model_fields or name in ServeSettings.model_fields
        return name if is_ours else flag[0]

    return _FLAG.sub(argument, message.replace("Start the server with", "Make the LLM with"))
