"""How a model marks its reasoning, how long it may go on, and whether a prompt has opened it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from endstop.contract.request import Thinking
from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.options import ReasoningStyle
from endstop.gateway.prepare.chat.abilities import PROBE, USER, Abilities, Render, calling
from endstop.gateway.protocol.request_bodies import EFFORTS, ChatBody


@dataclass(frozen=True)
class Markers:
    name: ReasoningStyle
    opening: str
    end: str
    gap: str = ""
    """The text between the end marker and the answer."""
    before_end: str = ""
    """The whitespace between the reasoning and the end marker."""
    empty: str = ""
    """The whitespace between the two markers when the reasoning is empty."""
    header: str = ""
    """The text that starts every answer. In a request with tools, their grammar includes it."""
    answer_end: str = ""
    switch: str = ""
    """The template's variable without which the model doesn't reason."""


MARKERS = {
    each.name: each
    for each in (
        Markers(
            "openai_gptoss",
            "<|channel|>analysis<|message|>",
            "<|end|>",
            "<|start|>assistant",
            header="<|channel|>final<|message|>",
        ),
        Markers("gemma4", "<|channel>thought\n", "<channel|>", before_end="\n"),
        Markers(
            "granite",
            "Here is my thought process:",
            "Here is my response:",
            "\n",
            switch="thinking",
        ),
        # Where a template doesn't show the whitespace, it is taken to be DeepSeek R1's.
        Markers("think", "<think>", "</think>", "\n\n", before_end="\n", empty="\n\n"),
        Markers("mistral", "[THINK]", "[/THINK]"),
    )
}
_GRANITE_3_3 = Markers(
    "granite", "<think>", "</think>", "<response>", answer_end="</response>", switch="thinking"
)
_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}
"""Thinking tokens, for a template that has no `reasoning_effort`. Higher efforts have no bound."""
_TAIL_TOKENS = 16
_THOUGHT = "endstop_thought"


def markers_in(source: str, chosen: ReasoningStyle | None, render: Render) -> Markers | None:
    """Return the chosen style's markers, or else the template's, with the template's whitespace."""
    if chosen in (None, "granite") and "<response></response>" in source:
        return _GRANITE_3_3
    found = (each for each in MARKERS.values() if _is_named(each, source))
    markers = MARKERS[chosen] if chosen else next(found, None)
    return _with_whitespace(markers, render) if markers and not markers.header else markers


def _is_named(markers: Markers, source: str) -> bool:
    """One mark is enough: OLMo 3's template opens a thought and never shows its end."""
    marks = (markers.opening.strip(), markers.end.rstrip(":"))
    return markers.header in source and any(mark in source for mark in marks)


def _with_whitespace(markers: Markers, render: Render) -> Markers:
    """Read the whitespace from a past turn that has a thought, or else from an empty thought."""
    opening, end = re.escape(markers.opening), re.escape(markers.end)
    on, off = ({"enable_thinking": each, "thinking": each} for each in (True, False))
    answer = {"role": "assistant", "content": PROBE, "reasoning_content": _THOUGHT}
    call = calling({}) | answer
    answered, called = (
        render([USER, turn], None, add_generation_prompt=False, **on) for turn in (answer, call)
    )
    switched_off = render([USER], None, **off)

    def first(default: str, *searches: tuple[str, str]) -> str:
        found = (re.search(pattern, text) for pattern, text in searches)
        return next((match[1] for match in found if match), default)

    # Gemma 4's older templates show a thought only before a call. SmolLM3's shows only an empty
    # one, whose last line break is the end's.
    before_end = first(
        markers.before_end,
        (rf"{_THOUGHT}(\s*){end}", answered + called),
        (rf"(\s?){end}\s*\Z", switched_off),
    )
    lead = answered.removeprefix(render([USER], None, **on))
    return replace(
        markers,
        opening=first("", (rf"\A(\s*){opening}", lead)) + markers.opening,
        before_end=before_end,
        empty=first(before_end and markers.empty, (rf"{opening}(\s*){end}\s*\Z", switched_off)),
        gap=first(markers.gap, (rf"{end}(\s*){PROBE}", answered), (rf"{end}(\s*)\Z", switched_off)),
    )


def effort_variables(effort: str, can: Abilities) -> dict[str, Any]:
    """Map `reasoning_effort` to template variables, using the nearest level that is supported."""
    variables: dict[str, Any] = dict.fromkeys(can.switches, effort != "none")
    levels = [each for each in can.efforts if each != "none" or effort == "none"]
    if levels:
        rank = EFFORTS.index
        variables["reasoning_effort"] = min(
            reversed(levels), key=lambda level: abs(rank(level) - rank(effort))
        )
    return variables


class Reasoning:
    def __init__(
        self,
        markers: Markers,
        can: Abilities,
        encode: Callable[[str], list[int]],
        vocabulary: Vocabulary,
    ) -> None:
        self.markers = markers
        self._budgets = {"none": 0} if can.efforts else _BUDGETS
        self._vocabulary = vocabulary
        controls = {vocabulary.tokens[token]: token for token in vocabulary.special}

        def tokens(text: str) -> tuple[int, ...]:
            # mistral-common never makes a control token from text.
            if text and text.encode() in controls:
                return (controls[text.encode()],)
            ids = encode(text)
            # SentencePiece puts a space before whatever it is given.
            return tuple(ids[bool(ids) and vocabulary.tokens[ids[0]] == b" " :])

        def ending(before: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
            """Return the tokens through the end marker's last one, and the tokens after it."""
            if len(end := tokens(markers.end)) == 1:
                return tokens(before) + end, tokens(markers.gap)
            # A mark that is spelled out shares tokens with its neighbours, as in ">\n\n".
            ids = tokens(before + markers.end + markers.gap)
            texts = accumulate(vocabulary.tokens[token] for token in ids)
            count = 1 + sum(markers.end.encode() not in text for text in texts)
            return ids[:count], ids[count:]

        self._opening, self._header = tokens(markers.opening), tokens(markers.header)
        self._ending, self._empty_ending = ending(markers.before_end), ending(markers.empty)

    def after(self, prompt: Sequence[int], body: ChatBody, with_tools: bool) -> Thinking | None:
        """Describe the reasoning that follows this prompt, or return None if it has ended."""
        opening, end = self.markers.opening.strip(), self.markers.end
        if body.continue_final_message and (continued := body.messages[-1].text):
            opened = continued.rfind(opening) > continued.rfind(end)
            closed = not opened
        else:
            pieces = (self._vocabulary.tokens[token] for token in prompt[-_TAIL_TOKENS:])
            tail = b"".join(pieces).decode(errors="ignore").rstrip()
            opened, closed = tail.endswith(opening), tail.endswith(end)
        if closed:
            return None
        budget: int | None = body.thinking_token_budget
        if body.thinking_token_budget < 0:
            budget = self._budgets.get(body.reasoning_effort or "")
        closing, gap = self._empty_ending if budget == 0 and not opened else self._ending
        header = () if with_tools else self._header
        return Thinking(() if opened else self._opening, end, closing, gap + header, budget, header)
