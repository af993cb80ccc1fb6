"""Puts each tool's result after its call, in the calls' order.

Most templates show no ids, so a model can pair a result with a call only by its position.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from endstop.contract.errors import BadRequest
from endstop.gateway.prepare.long_texts import TOO_LONG
from endstop.gateway.protocol.messages import Message, PastCall
from endstop.gateway.protocol.parsing import MAX_CONTAINERS

MAX_PAST_CALLS = 20_000
_NO_RESULT = Message.model_validate({"role": "tool", "content": "(No result was given.)"})


@dataclass
class _Call:
    given: PastCall
    turn: int
    results: list[Message] = field(default_factory=list)
    shown_after: int | None = None
    """The turn that the result followed, if the assistant answered before the result came."""


@dataclass
class _Turn:
    """A message that isn't a tool's result."""

    message: Message | None
    calls: list[_Call] = field(default_factory=list)
    late: list[_Call] = field(default_factory=list)
    """The calls of earlier turns that are shown after this turn."""
    strays: list[Message] = field(default_factory=list)
    """Results that follow this turn and answer no call."""


def paired(messages: Sequence[Message]) -> Sequence[Message]:
    """Return the messages in the prompt's order. A well-ordered conversation is unchanged."""
    _check_past_calls(messages)
    if not any(message.role == "tool" for message in messages):
        return messages
    turns, unmatched = _match_by_id(messages)
    waiting: dict[str, deque[_Call]] = {}
    for call in (call for turn in turns for call in turn.calls if not call.results):
        waiting.setdefault(call.given.id, deque()).append(call)
    for index, turn in unmatched:
        result = messages[index]
        if result.tool_call_id and (later := waiting.get(result.tool_call_id)):
            later.popleft().results.append(result)  # The result was sent before its call.
        elif found := _without_id(result, turn, f"messages[{index}].tool_call_id"):
            found.results.append(result)
        else:
            turn.strays.append(result)
    return [message for turn in turns for message in _shown(turn)]


def _check_past_calls(messages: Sequence[Message]) -> None:
    """Limit past calls. Their arguments are JSON in strings, which a body's limits don't see."""
    texts = [call.function.arguments for message in messages for call in message.tool_calls]
    if len(texts) > MAX_PAST_CALLS:
        raise BadRequest(f"The messages have over {MAX_PAST_CALLS} calls.", "messages", TOO_LONG)
    if sum(text.count("[") + text.count("{") for text in texts) > (limit := 4 * MAX_CONTAINERS):
        raise BadRequest(f"Past calls' arguments have over {limit} brackets.", "messages", TOO_LONG)


def _match_by_id(messages: Sequence[Message]) -> tuple[list[_Turn], list[tuple[int, _Turn]]]:
    """Return the turns, and each unmatched result's index with the turn that it may answer."""
    turns, unmatched = [calling := _Turn(None)], []
    # Some servers number each turn's calls from 0, so an id means its latest calls.
    latest: dict[str, list[_Call]] = {}
    answered = 0
    for index, message in enumerate(messages):
        if message.role != "tool":
            calls = [_Call(call, len(turns)) for call in message.tool_calls]
            latest |= {call.given.id: [] for call in calls}
            for call in calls:
                latest[call.given.id].append(call)
            if message.role == "assistant" and not calls:
                answered = len(turns)
            turns.append(_Turn(message, calls))
            if calls or message.role == "assistant" or all(each.results for each in calling.calls):
                calling = turns[-1]
        elif message.tool_call_id and (same := latest.get(message.tool_call_id)):
            call = _first_waiting(same, message) or same[-1]
            if call.turn < answered and not call.results:
                call.shown_after = len(turns) - 1
                turns[-1].late.append(call)
            call.results.append(message)
        else:
            unmatched.append((index, calling))
    return turns, unmatched


def _first_waiting(calls: Sequence[_Call], result: Message) -> _Call | None:
    waiting = [call for call in calls if not call.results]
    named = (call for call in waiting if call.given.function.name == result.name)
    return next(named, waiting[0] if waiting else None)


def _without_id(result: Message, turn: _Turn, param: str) -> _Call | None:
    """Find the call of a result that no id matches, by the tool's name and then by order."""
    if not result.tool_call_id or len(turn.calls) == 1:
        return _first_waiting(turn.calls, result)
    call = _first_waiting([call for call in turn.calls if not call.given.id], result)
    if call is None and (waiting := _first_waiting(turn.calls, result)):
        raise BadRequest(
            f"A tool's result has the id {result.tool_call_id[:100]!r}, which no call has, while "
            f"the call {waiting.given.id[:100]!r} has no result.",
            param,
        )
    return call


def _shown(turn: _Turn) -> Iterator[Message]:
    if turn.message and not turn.calls:
        yield turn.message
    elif turn.message:
        calls = [call for call in turn.calls if call.shown_after is None]
        if calls or turn.message.text:
            yield from _with_results(turn.message, calls)
    if turn.late:
        yield from _with_results(Message(role="assistant"), turn.late)
    yield from turn.strays


def _with_results(message: Message, calls: list[_Call]) -> Iterator[Message]:
    # A template that does read ids needs those of one turn to differ.
    shown: dict[str, PastCall] = {}
    for position, call in enumerate(calls):
        unique = call.given.id
        while unique in shown:
            unique += f"_{position}"
        shown[unique] = call.given.model_copy(update={"id": unique})
    yield message.model_copy(update={"tool_calls": list(shown.values())})
    last = max((position for position, call in enumerate(calls) if call.results), default=-1)
    for call, unique in zip(calls[: last + 1], shown, strict=False):
        # A gap would shift the results after it onto the wrong calls, and so would a second result.
        results = call.results or [_NO_RESULT]
        if call is not calls[-1]:
            content = [part for result in results for part in result.content]
            results = [results[0].model_copy(update={"content": content})]
        yield from (result.model_copy(update={"tool_call_id": unique}) for result in results)
