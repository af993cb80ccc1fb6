"""From a request that names a task to the chat that the task's model was fitted on."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from endstop.contract import placeholders
from endstop.contract.constraint import Constraint, JsonSchema
from endstop.contract.errors import BadRequest
from endstop.gateway.options import GatewayOptions
from endstop.gateway.prepare.constraints import UNASKED_ENUM_OPTIONS, read_constraint
from endstop.gateway.protocol.messages import Message
from endstop.gateway.protocol.parsing import compact_json
from endstop.gateway.protocol.request_bodies import ChatBody, StructuredOutputs
from endstop.gateway.tasks.nulls import omissible_keys, with_optional
from endstop.gateway.tasks.task import SHAPES, Task


def task_chat(task: Task, body: ChatBody, options: GatewayOptions) -> ChatBody:
    """A request's options, and even its constraint, take the place of the task's own."""
    for name in ("tools", "echo", "continue_final_message"):
        if getattr(body, name):
            raise BadRequest(f"{name} can't be used with a task.", name)
    outputs = dict(task.structured_outputs)
    if read_constraint(body, options):
        outputs = {name: value for name, value in outputs.items() if name not in SHAPES}
    if body.structured_outputs.whitespace_pattern or body.guided_whitespace_pattern:
        outputs.pop("disable_any_whitespace", None)
    outputs |= body.structured_outputs.model_dump(by_alias=True, exclude_unset=True)
    # Only a value's report tells whether it is a guess.
    outputs["field_report"] = shows_fields(body) or task.drops_guesses
    if not body.structured_outputs.field_report:
        outputs.setdefault("max_enum_options", UNASKED_ENUM_OPTIONS if shows_fields(body) else 0)
    defaults: dict[str, Any] = {"temperature": 0.0, "max_tokens": task.max_tokens}
    if task.method != "unfitted" and body.thinking_token_budget < 0:
        # No label has any reasoning, so neither do the examples or what an adapter has learnt.
        defaults["reasoning_effort"] = "none"
    return body.model_copy(
        update={
            **{name: value for name, value in defaults.items() if getattr(body, name) is None},
            "messages": task_messages(task, body.messages),
            "structured_outputs": StructuredOutputs.model_validate(outputs),
        }
    )


def shows_fields(body: ChatBody) -> bool:
    """A task's reply has each value's report, unless the request turns that off."""
    options = body.structured_outputs
    return options.field_report or "field_report" not in options.model_fields_set


def task_messages(task: Task, given: Sequence[Message]) -> list[Message]:
    columns = task.columns
    if [each.role for each in given] != ["user"] * len(columns):
        wanted = "one user message, with the text"
        if len(columns) > 1:
            wanted = f"{len(columns)} user messages, with {', '.join(columns)} in that order"
        raise BadRequest(f"This task has its own prompt. Send only {wanted}.", "messages")
    for index, message in enumerate(given):
        if not isinstance(message.shown, str):
            raise BadRequest(
                "This task was fitted on text, so it can't be given an image. Send the image to "
                "the base model, with the task's schema.",
                f"messages[{index}].content",
                "unsupported_parameter",
            )

    def asked(texts: Sequence[str]) -> tuple[str, str]:
        cells = dict(zip(columns, texts, strict=True))
        return "user", placeholders.render(task.prompt, cells.__getitem__)

    turns = [("system", task.system)] if task.system else []
    for example in task.examples:
        turns += [asked(example.texts), ("assistant", example.reply)]
    turns.append(asked([each.text for each in given]))
    return [Message.model_validate({"role": role, "content": text}) for role, text in turns]


def with_nulls_omitted(constraint: Constraint) -> tuple[Constraint, list[str]]:
    """The constraint that a fitted model writes under, and the keys that it may leave out."""
    if not isinstance(constraint.shape, JsonSchema):
        return constraint, []
    schema = json.loads(constraint.shape.text)
    keys = omissible_keys(schema)
    shape = JsonSchema(compact_json(with_optional(schema, keys), "model"))
    return replace(constraint, shape=shape), keys
