"""How a model marks its reasoning, how long it may go on, and whether a prompt has opened it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from endstop.contract.errors import BadRequest
from endstop.contract.request import Thinking
from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.options import ReasoningStyle
from endstop.gateway.prepare.chat.abilities import PROBE, USER, Abilities, Render
from endstop.gateway.protocol.request_bodies import EFFORTS, ChatBody


@dataclass(frozen=True)
class Markers:
    name: ReasoningStyle
    opening: str
    end: str
    gap: str = ""
    """What lies between the end and the answer."""
    header: str = ""
    """It starts every answer, with or without reasoning. Beside tools, their grammar has it."""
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
        Markers("gemma4", "<|channel>thought\n", "<channel|>"),
        Markers(
            "granite",
            "Here is my thought process:",
            "Here is my response:",
            "\n",
            switch="thinking",
        ),
        Markers("think", "<think>", "</think>", "\n\n"),
        Markers("mistral", "[THINK]", "[/THINK]"),
    )
}
_GRANITE_3_3 = Markers(
    "granite", "<think>", "</think>", "<response>", answer_end="</response>", switch="thinking"
)
_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}
"""Thinking tokens, for a template that has no `reasoning_effort`. Higher efforts have no bound."""
_TAIL_TOKENS = 16


def markers_in(source: str, chosen: ReasoningStyle | None, render: Render) -> Markers | None:
    """The chosen style, or else the template's own, with the template's own whitespace."""
    if chosen in (None, "granite") and "<response></response>" in source:
        return _GRANITE_3_3
    found = (m for m in MARKERS.values() if m.end.rstrip(":") in source and (m.header in source))
    if (markers := MARKERS[chosen] if chosen else next(found, None)) != MARKERS["think"]:
        return markers
    answer = {"role": "assistant", "content": PROBE, "reasoning_content": "So"}
    prompt = render([USER], None, enable_thinking=True)
    whole = render([USER, answer], None, enable_thinking=True, add_generation_prompt=False)
    _, end, gap = whole.partition(PROBE)[0].rpartition("</think>")
    lead = whole.removeprefix(prompt).partition("<think>")[0]
    return Markers(
        "think",
        lead * lead.isspace() + "<think>",
        "</think>",
        gap if end and not gap.strip() else "\n\n",
    )


def effort_variables(effort: str, can: Abilities) -> dict[str, Any]:
    """The template's variables for a `reasoning_effort`. It gets the nearest one that it takes."""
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

        opening, closing, gap, header = map(
            tokens, (markers.opening, markers.end, markers.gap, markers.header)
        )
        self._beside_tools = Thinking(opening, markers.end, closing, gap)
        self._alone = replace(self._beside_tools, gap=gap + header, header=header)

    def after(self, prompt: Sequence[int], body: ChatBody, with_tools: bool) -> Thinking | None:
        """None if the reasoning is over."""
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
        thinking = replace(self._beside_tools if with_tools else self._alone, budget=budget)
        return replace(thinking, opening=()) if opened else thinking


def refuse_budget(body: ChatBody) -> None:
    """For a model that doesn't reason."""
    if body.thinking_token_budget >= 0:
        raise BadRequest(
            "thinking_token_budget needs a reasoning model. If this is one, start the server "
            "with --reasoning-parser.",
            "thinking_token_budget",
        )
