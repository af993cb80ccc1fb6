"""Scores tool calls by the rules of the Berkeley Function Calling Leaderboard's AST checker.

A row lists the accepted values of each argument, and "" among them means that it may be left out.
The checker's quirks are kept, so that scores can be compared with the published ones.
"""

import json
import re
from typing import Any, NamedTuple

Row = dict[str, Any]

_TYPES: dict[str, type] = {
    "string": str,
    "any": str,
    "integer": int,
    "float": float,
    "boolean": bool,
    "array": list,
    "tuple": list,
    "dict": dict,
}


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def category(row: Row) -> str:
    return str(row["id"]).rpartition("_")[0].removesuffix("_python").replace("_", " ")


def calls_in_text(text: str) -> list[Call]:
    """Read Hermes's tags as BFCL does.

    A call that isn't JSON is skipped. JSON of the wrong shape spoils the whole reply.
    """
    calls = []
    for written in re.findall(r"<tool_call>\n(.*?)\n</tool_call>", text, re.DOTALL):
        try:
            call = json.loads(written)
        except ValueError:
            continue
        match call:
            case {"name": name, "arguments": dict(arguments)}:
                calls.append(Call(name, arguments))
            case _:
                return []
    return calls


def is_right(row: Row, calls: list[Call]) -> bool:
    """Each expected call takes the first unused call that matches it, so order doesn't count."""
    expected = row.get("ground_truth") or []
    if len(calls) != len(expected):
        return False
    functions, unused = {function["name"]: function for function in row["function"]}, list(calls)
    for answer in expected:
        [(name, accepted)] = answer.items()
        function = row["function"][0] if category(row) == "simple" else functions[name]
        matches = (i for i, call in enumerate(unused) if _call_matches(call, function, accepted))
        if (index := next(matches, None)) is None:
            return False
        del unused[index]
    return True


def _call_matches(call: Call, function: Row, accepted: dict[str, list[Any]]) -> bool:
    schema, given = function["parameters"], call.arguments
    needed = {*schema["required"], *(key for key, values in accepted.items() if "" not in values)}
    return (
        call.name == function["name"]
        and needed <= given.keys() <= schema["properties"].keys() & accepted.keys()
        and all(_value_matches(given[k], schema["properties"][k], accepted[k]) for k in given)
    )


def _value_matches(value: Any, schema: Row, accepted: list[Any]) -> bool:
    declared = _TYPES[schema["type"]]
    items = _TYPES[schema["items"]["type"]] if declared is list else None
    if declared is float and type(value) is int:
        value = float(value)
    labelled = _labelled_type(accepted) or declared
    if type(value) not in (declared, labelled):
        return False
    if items and type(value) is list and not any(_has_items(value, items, a) for a in accepted):
        return False
    # A label whose type isn't the schema's stands for a variable, and must be matched exactly.
    if labelled is not declared:
        return value in accepted
    if declared is dict:
        return any(_object_matches(value, each) for each in accepted)
    if items is dict:
        return any(
            len(value) == len(each) and all(map(_object_matches, value, each)) for each in accepted
        )
    if declared is list:
        return list(map(_normalised, value)) in [list(map(_normalised, a)) for a in accepted]
    return _normalised(value) in map(_normalised, accepted)


def _labelled_type(accepted: list[Any]) -> type | None:
    return next((type(value) for value in accepted if value != ""), None)


def _has_items(value: list[Any], declared: type, accepted: Any) -> bool:
    """Inside a list, an integer doesn't pass for a float."""
    if not isinstance(accepted, list):
        return True
    return all(type(item) in (declared, _labelled_type(accepted)) for item in value)


def _object_matches(value: Any, accepted: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(accepted, dict)):
        return False
    needed = {key for key, values in accepted.items() if "" not in values}
    return needed <= value.keys() <= accepted.keys() and all(
        _normalised(value[key]) in map(_normalised, accepted[key]) for key in value
    )


def _normalised(value: Any) -> Any:
    """Strings are compared without their case, spaces and some punctuation."""
    if not isinstance(value, str):
        return value
    return re.sub(r"[ ,./_*^-]", "", value).lower().replace("'", '"')
