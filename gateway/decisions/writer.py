"""The writer for /v1/decisions, which turns each question's probabilities into its answer."""

from collections.abc import Sequence
from typing import Literal

from typing_extensions import TypedDict

from endstop.gateway.decisions.bodies import Question
from endstop.gateway.protocol.reply_bodies import Usage


class PredicateAnswer(TypedDict):
    type: Literal["predicate"]
    name: str | None
    probability: float


class ChoiceProbability(TypedDict):
    value: str | bool
    probability: float


class ChoiceAnswer(TypedDict):
    type: Literal["choice"]
    name: str | None
    choice: str | bool
    confidence: float
    probabilities: list[ChoiceProbability]


class LevelProbability(TypedDict):
    label: str
    value: int
    probability: float


class ScoreAnswer(TypedDict):
    type: Literal["score"]
    name: str | None
    score: float
    confidence: float
    probabilities: list[LevelProbability]


class DecisionUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class Decision(TypedDict):
    model: str
    answers: list[PredicateAnswer | ChoiceAnswer | ScoreAnswer]
    usage: DecisionUsage


def decision(
    model: str, questions: Sequence[Question], probabilities: Sequence[list[float]], usage: Usage
) -> Decision:
    """`probabilities` are in the caller's order of options. A predicate's first is that of true."""
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return {
        "model": model,
        "answers": [_answer(*each) for each in zip(questions, probabilities, strict=True)],
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": 0,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage["total_tokens"],
        },
    }


def _answer(question: Question, found: list[float]) -> PredicateAnswer | ChoiceAnswer | ScoreAnswer:
    name, confidence = question.name, max(found)
    if question.type == "predicate":
        return PredicateAnswer(type="predicate", name=name, probability=found[0])
    if question.type == "choice":
        choices = [
            ChoiceProbability(value=option.value, probability=probability)
            for option, probability in zip(question.choices, found, strict=True)
        ]
        # The caller's order doesn't even break a tie.
        tied = (each["value"] for each in choices if each["probability"] == confidence)
        best = min(tied, key=repr)
        return ChoiceAnswer(
            type="choice", name=name, choice=best, confidence=confidence, probabilities=choices
        )
    levels = [
        LevelProbability(label=level.label, value=value, probability=found[value])
        for value, level in enumerate(question.levels)
    ]
    mean = min(sum(value * probability for value, probability in enumerate(found)), len(found) - 1)
    return ScoreAnswer(
        type="score", name=name, score=mean, confidence=confidence, probabilities=levels
    )
