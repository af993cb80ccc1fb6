"""Where, in a message that the model is to continue, the constrained text may have begun."""

import re

from endstop.contract.constraint import JsonSchema
from endstop.contract.errors import BadRequest
from endstop.gateway.prepare.constraints import RequestedConstraint

MAX_PREFIX = 65_536
"""The most characters at the end of a message that a constraint can cover."""
CONTINUE = "continue_final_message"
_MOST_STARTS = 64
# A plain word in mid-sentence is prose, even if it is a label's first letters: "It is a".
_START = re.compile(r"""(?:^|[:=`*"'(]) *+(?=\S)|(?<!\S)(?=[{\["<-]|\S{0,32}\d)""", re.MULTILINE)
_JSON_START = re.compile(r"""\{\s*+(?:["']|\Z)|\[\s*+(?:[{\["'\d-]|true|false|null|\Z)""")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|[{}\[\]]', re.DOTALL)


def possible_starts(message: str, requested: RequestedConstraint) -> tuple[tuple[int, ...], bool]:
    """The offsets to try, and whether the last opens JSON or a tool call, and so can't be prose.

    The earliest offset from which the constraint accepts the message is the start.
    """
    tools = requested.tools
    if tools:
        opened = [at for mark in tools.syntax.triggers if (at := message.find(mark)) >= 0]
        writes_json = isinstance(tools.answer, JsonSchema) or tools.syntax.unmarked
    else:
        opened, writes_json = [], isinstance(requested.constraint.shape, JsonSchema)
    if writes_json and (bracket := _unclosed_json(message)) is not None:
        opened.append(bracket)
    end, first = min(opened, default=len(message)), max(len(message) - MAX_PREFIX, 0)
    if end < first:
        raise BadRequest(
            f"The JSON or tool call to continue is over {MAX_PREFIX} characters.", CONTINUE
        )
    offsets = []
    if not tools or tools.answer:
        found = {0, *(match.end() for match in _START.finditer(message, first))}
        offsets = sorted(at for at in found if first <= at < end)
        del offsets[_MOST_STARTS // 2 : -_MOST_STARTS // 2]
    return (*offsets, end) if opened else tuple(offsets), bool(opened)


def _unclosed_json(message: str) -> int | None:
    """The offset of the outermost object or list that the message leaves open."""
    at = 0
    while start := _JSON_START.search(message, at):
        depth = 0
        for token in _JSON_TOKEN.finditer(message, start.start()):
            depth += (token[0] in ("{", "[")) - (token[0] in ("}", "]"))
            if not depth:
                at = token.end()
                break
        else:
            return start.start()
    return None
