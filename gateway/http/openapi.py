"""The OpenAPI document, made from the types that the routes really parse and send."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter
from starlette.routing import compile_path

from endstop.gateway.http.api_dialects import ANTHROPIC
from endstop.gateway.http.routes import Route
from endstop.gateway.protocol.field_types import Body


def openapi_document(routes: Sequence[Route], keyed: bool) -> dict[str, Any]:
    used = (
        kind for r in routes for kind in (r.dialect.error_type, r.body, r.reply, r.chunk) if kind
    )
    schemas, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in dict.fromkeys(used)],
        ref_template="#/components/schemas/{model}",
    )
    for body in {route.body for route in routes if route.body}:
        schema = definitions["$defs"][schemas[body, "validation"]["$ref"].rpartition("/")[2]]
        schema["properties"] = _listed_fields(body, schema)

    def content(kind: Any, media_type: str = "application/json") -> dict[str, Any]:
        return {media_type: {"schema": schemas[kind, "validation"]}}

    def event(route: Route) -> dict[str, Any]:
        kinds = route.chunk, route.dialect.error_type
        either = {"anyOf": [schemas[each, "validation"] for each in kinds]}
        encoded = {"contentMediaType": "application/json", "contentSchema": either}
        data = {"type": "string", "anyOf": [{"const": "[DONE]"}, encoded]}
        return {"type": "object", "properties": {"data": data}, "required": ["data"]}

    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        *_, parameters = compile_path(route.path)
        whole = content(route.reply, "text/plain") if route.reply is str else content(route.reply)
        streamed = {"text/event-stream": {"schema": event(route)}} if route.chunk else {}
        operation = {
            "summary": route.summary,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in parameters
            ],
            "responses": {
                "200": {"description": "Success", "content": whole | streamed},
                "default": {
                    "description": "An error",
                    "content": content(route.dialect.error_type),
                },
            },
        }
        if keyed and not route.probe:
            operation["security"] = [
                {"key": []},
                *[{"x-api-key": []}] * (route.dialect == ANTHROPIC),
            ]
        if route.body:
            operation["requestBody"] = {"required": True, "content": content(route.body)}
        paths.setdefault(route.name, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Endstop",
            "version": version("endstop"),
            "description": "In a request, `null` means a field's default.",
        },
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer"},
                "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }


def _listed_fields(body: type[Body], schema: dict[str, Any]) -> dict[str, Any]:
    """The body's properties: first the required ones, then the main ones, and then the rest.

    Pydantic lists a base class's fields first, and drops a field's description when a subclass
    changes its type, as a sidecar's does.
    """
    inherited = {
        field.alias or name: {"description": field.description}
        for base in reversed(body.__mro__)
        if issubclass(base, Body)
        for name, field in base.model_fields.items()
        if field.description
    }
    properties = schema["properties"]
    order = (*schema.get("required", ()), *body.main_fields, *properties)
    return {
        name: inherited.get(name, {}) | properties[name] for name in order if name in properties
    }
