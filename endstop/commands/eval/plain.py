"""Builds the request for a server that isn't Endstop, and refuses flags that it would ignore."""

import asyncio
from contextlib import ExitStack, closing
from dataclasses import replace

from endstop.batch import exact_numbers
from endstop.batch.extraction import Extraction
from endstop.batch.parts.validating import Checker
from endstop.commands.batch.plan import JobPlan
from endstop.config.base import flag
from endstop.contract.errors import StartupError
from endstop.evaluation.plain_server import PlainAsker, reply_schema, response_format
from endstop.gateway.tasks.task import SHAPES

_ONLY_FOR_ENDSTOP = ("source", "show_schema", "stop_repetition", "review_below")
_WITHOUT_EFFECT = {*SHAPES, "json_object", "field_report", "max_enum_options", "show_schema"}
"""The options that are the constraint itself, or that the job added."""


def plain_asker(
    plan: JobPlan, extraction: Extraction, model: str, stack: ExitStack, runner: asyncio.Runner
) -> PlainAsker:
    settings, request = plan.settings, extraction.request
    refused = [flag(name) for name in _ONLY_FOR_ENDSTOP if getattr(settings, name)]
    extra = settings.request or {}
    options = request.fields["structured_outputs"].keys() - _WITHOUT_EFFECT
    refused += sorted(options - (extra.get("structured_outputs") or {}).keys())
    if refused:
        raise StartupError(
            f"--url is not Endstop, so {refused[0]} would have no effect. Leave it out, or put a "
            "sidecar in front of the server."
        )
    assert plan.constraint
    schema = reply_schema(plan.constraint.shape)
    limit = {"max_tokens": settings.max_tokens} if settings.max_tokens else {}
    fields = {"model": model, "temperature": 0, "response_format": response_format(schema)}
    # A null in --request removes a field, for a model that refuses any temperature.
    fields = {name: value for name, value in (fields | extra | limit).items() if value is not None}
    checker = stack.enter_context(closing(Checker(exact_numbers.dumps(schema))))
    runner.run(checker.violation("null"))  # The child starts now, and not in the timed run.
    return PlainAsker(replace(request, fields=fields, source=None, quotes=False), checker)
