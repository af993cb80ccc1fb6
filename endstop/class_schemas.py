"""A class's JSON Schema, with the limits that Pydantic validates but omits from its own schema."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema, to_jsonable_python

from endstop.grammar_cache.schema.advice import MAY_REFUSE, Advice
from endstop.grammar_cache.schema.dialect import pointer_step
from endstop.grammar_cache.schema.pydantic.bounds import DIGIT_LIMITS
from endstop.grammar_cache.schema.pydantic.comparisons import BOUNDS
from endstop.grammar_cache.schema.pydantic.field_types import HTTP_URL_LENGTH


class FullSchema(GenerateJsonSchema):
    """Writes the limits that Pydantic omits. Pass it to Pydantic as the `schema_generator`."""

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        written = super().decimal_schema(schema)
        string = written.get("anyOf", [written])[-1]
        string |= {"format": "decimal", **_given(schema, *DIGIT_LIMITS)}
        return written

    def date_schema(self, schema: core_schema.DateSchema) -> JsonSchemaValue:
        return super().date_schema(schema) | _given(schema, *BOUNDS)

    def time_schema(self, schema: core_schema.TimeSchema) -> JsonSchemaValue:
        return _with_zone(super().time_schema(schema), schema)

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JsonSchemaValue:
        return _with_zone(super().datetime_schema(schema), schema)

    def timedelta_schema(self, schema: core_schema.TimedeltaSchema) -> JsonSchemaValue:
        return super().timedelta_schema(schema) | _given(schema, *BOUNDS)

    def url_schema(self, schema: core_schema.UrlSchema) -> JsonSchemaValue:
        written = super().url_schema(schema)
        schemes = schema.get("allowed_schemes")
        if schemes and schema.get("max_length") != HTTP_URL_LENGTH:
            written["pattern"] = "^(?:" + "|".join(schemes).replace("+", r"\+") + ")://"
        return written

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        written = super().str_schema(schema)
        strips = schema.get("strip_whitespace", self._config.str_strip_whitespace)
        if strips and (least := written.get("minLength")):
            written.setdefault("pattern", rf"^\S[\s\S]{{{least - 2},}}\S$" if least > 1 else r"\S")
        return written

    def chain_schema(self, schema: core_schema.ChainSchema) -> JsonSchemaValue:
        """Pydantic puts a `pattern` that follows a validator in a later step of the chain."""
        written = super().chain_schema(schema)
        for step in schema["steps"][1:]:
            written = _given(step.get("schema", {}), "pattern") | written
        return written

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        written = super().dict_schema(schema)
        keys = self.generate_inner(schema["keys_schema"]) if "keys_schema" in schema else {}
        if keys.get("anyOf", [{}])[-1].get("format") == "decimal":
            keys = keys["anyOf"][0]
        if keys.get("type") in ("integer", "number", "boolean"):
            written.setdefault("propertyNames", keys)
        return written


def full_schema(model: type[BaseModel]) -> dict[str, Any]:
    return model.model_json_schema(schema_generator=FullSchema)


def unstated_limits(adapter: TypeAdapter[Any]) -> Iterator[Advice]:
    """Yields a warning for each place where Pydantic's schema allows what the class refuses."""
    full = adapter.json_schema(schema_generator=FullSchema)
    for pointer, missing in _differences(adapter.json_schema(), full, ""):
        message = (
            f"Pydantic's own schema leaves out {json.dumps(missing)}, so the class may refuse a "
            "reply. `endstop.LLM` and `endstop batch` add that. With another client, send "
            "`model_json_schema(schema_generator=endstop.FullSchema)`."
        )
        yield Advice(code=MAY_REFUSE, pointer=pointer, message=message)


def _differences(own: Any, full: Any, pointer: str) -> Iterator[tuple[str, dict[str, Any]]]:
    missing = {}
    for key, value in full.items():
        here, known = f"{pointer}/{pointer_step(key)}", own.get(key)
        if value == known:
            continue
        if isinstance(value, dict) and isinstance(known, dict):
            yield from _differences(known, value, here)
        elif isinstance(value, list) and isinstance(known, list) and len(value) == len(known):
            for index, pair in enumerate(zip(known, value, strict=True)):
                yield from _differences(*pair, f"{here}/{index}") if pair[0] != pair[1] else ()
        else:
            missing[key] = value
    if missing:
        yield pointer, missing


def _given(schema: Any, *names: str) -> dict[str, Any]:
    return {
        name: to_jsonable_python(schema[name]) for name in names if schema.get(name) is not None
    }


def _with_zone(written: JsonSchemaValue, schema: Any) -> JsonSchemaValue:
    if "format" not in written:
        return written
    zone = schema.get("tz_constraint")
    if zone == "naive":
        written["format"] += "-local"
    elif zone is not None:
        written["pattern"] = r"(?:Z|[+-]\d\d:\d\d)$"
    return written | _given(schema, *BOUNDS)
