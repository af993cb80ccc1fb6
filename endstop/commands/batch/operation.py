"""Builds a job's operation from the arguments of `endstop batch`."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from endstop.batch import exact_numbers
from endstop.batch.class_replies import ReplyClass
from endstop.batch.extraction import Extraction
from endstop.batch.openai_format import OpenAIBatch
from endstop.batch.operations import Operation
from endstop.batch.prompts import DEFAULT_PROMPT, RowPrompt, RowTemplate
from endstop.batch.tasks import task_prompt
from endstop.commands.schema_file import (
    constraint_in,
    naming_in_errors,
    read_class,
    read_constraint_fields,
)
from endstop.config.base import flag
from endstop.config.batch_settings import LOCAL_TASK, BatchSettings, RowSettings
from endstop.contract.constraint import Constraint, JsonSchema
from endstop.contract.errors import BadRequest, StartupError
from endstop.gateway.prepare.constraints import UNASKED_ENUM_OPTIONS, read_constraint
from endstop.gateway.protocol.parsing import parse_body
from endstop.gateway.protocol.request_bodies import ChatBody, ConstraintBody
from endstop.gateway.protocol.unknown_fields import ignored_header
from endstop.gateway.tasks.task import Task
from endstop.grammar_cache.schema.dialect import QUOTE

_OWN_FIELDS = ("messages", "stream", "n", "tools", "model")


def read_operation(
    schema: str | None, settings: BatchSettings, is_table: bool
) -> tuple[Operation, Constraint | None]:
    if schema is None:
        if given := RowSettings.model_fields.keys() & settings.model_fields_set:
            raise StartupError(f"{flag(min(given))} needs --schema or --task.")
        return OpenAIBatch(), None
    prompt = _prompt(settings)
    with naming_in_errors(schema):
        fields, adapter = read_constraint_fields(schema), read_class(schema)
        constraint = constraint_in(fields, settings)
        shape = constraint.shape
        reply_schema = json.loads(shape.text) if isinstance(shape, JsonSchema) else None
        read, output_schema = _reader(reply_schema), reply_schema
        if adapter:
            reply_class = ReplyClass(adapter)
            read, output_schema = reply_class.document, reply_class.document_schema()
    with naming_in_errors("--request"):
        fields = _request_fields(fields, settings, is_table)
    source = None if settings.source is None else RowTemplate(settings.source)
    quotes = QUOTE in str(shape) and "source" not in fields["structured_outputs"]
    request = RowPrompt(prompt, source, settings.system, fields, quotes, reply_schema)
    return _extraction(request, read, output_schema, settings, is_table), constraint


def task_operation(task: Task, settings: BatchSettings, is_table: bool) -> Extraction:
    request = task_prompt(task, LOCAL_TASK)
    with naming_in_errors("--request"):
        fields = request.fields | _request_fields(request.fields, settings, is_table)
        if read_constraint(parse_body(ConstraintBody, settings.request or {}), settings.gateway):
            raise BadRequest("--task has its own constraint. Leave this one out.")
    quotes = request.quotes and "source" not in fields["structured_outputs"]
    request = replace(request, fields=fields, quotes=quotes)
    return _extraction(request, _reader(request.schema), request.schema, settings, is_table)


def _prompt(settings: BatchSettings) -> RowTemplate:
    """A column of --image goes before the prompt, unless the prompt gives it a place."""
    default = "" if settings.image else DEFAULT_PROMPT
    given = RowTemplate(default if settings.prompt is None else settings.prompt)
    unplaced = [
        f"{{{name}}}" for name in dict.fromkeys(settings.image) if name not in given.columns
    ]
    prompt = RowTemplate("\n\n".join(filter(None, (*unplaced, given.text))))
    if not prompt.columns:
        raise StartupError(
            "--prompt names no column. Put one in braces, as in {text}, which in a folder stands "
            "for each file's text or images."
        )
    return prompt


def _reader(schema: Any) -> Callable[[str], Any]:
    return str if schema is None else exact_numbers.loads


def _extraction(
    request: RowPrompt,
    read: Callable[[str], Any],
    output_schema: Any,
    settings: BatchSettings,
    is_table: bool,
) -> Extraction:
    # A table's kept cells come straight from the input, where they have their types.
    kept = () if is_table else settings.keep
    return Extraction(request, settings.id, kept, settings.review_below, read, output_schema)


def _request_fields(
    constraint: dict[str, Any], settings: BatchSettings, is_table: bool
) -> dict[str, Any]:
    extra = settings.request or {}
    if own := [name for name in _OWN_FIELDS if name in extra]:
        raise BadRequest(f"The job sets {own[0]} itself. Leave it out.")
    messages = {"messages": [{"role": "user", "content": ""}]}
    if ignored := ignored_header(parse_body(ChatBody, extra | messages), extra):
        raise BadRequest(f"These fields would have no effect: {ignored}.")
    known = ConstraintBody.model_fields.keys() - {"model"}
    fields = {name: value for name, value in constraint.items() if name in known}
    options = {
        "field_report": True,
        **({"stop_repetition": True} if settings.stop_repetition else {}),
        **({} if settings.show_schema is None else {"show_schema": settings.show_schema}),
        **(fields.get("structured_outputs") or {}),
        **(extra.get("structured_outputs") or {}),
    }
    is_shown = options["field_report"] and not is_table
    options.setdefault("max_enum_options", UNASKED_ENUM_OPTIONS if is_shown else 0)
    limit = {"max_tokens": settings.max_tokens} if settings.max_tokens else {}
    return {"temperature": 0, **fields, **extra, **limit, "structured_outputs": options}
