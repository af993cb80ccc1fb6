"""Turns timed replies into a server's figures. Validity is judged with none of Endstop's code."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any, Literal

import jsonschema
import numpy as np

from loadtest.client import Run, TimedReply
from loadtest.workloads import Body

Verdict = Literal["valid", "closed early", "invalid", "failed"]


def schema_of(body: Body) -> Any:
    if "tools" in body:
        return body["tools"][0]["function"]["parameters"]
    return body["response_format"]["json_schema"]["schema"] if "response_format" in body else None


def judge(body: Body, reply: TimedReply) -> Verdict:
    """A document is valid only if the model itself finished it."""
    if reply.error or not reply.finish_reason:
        return "failed"
    if (schema := schema_of(body)) is None:
        return "invalid" if any(stop in reply.text for stop in body.get("stop", ())) else "valid"
    try:
        jsonschema.validate(json.loads(reply.text), schema)
    except (ValueError, jsonschema.ValidationError):
        return "invalid"
    return "closed early" if reply.closed_early else "valid"


@dataclass(frozen=True)
class Figures:
    workload: str
    load: str
    server: str
    unit: str
    """The headline's unit: valid documents where there is a schema, and otherwise tokens."""
    rounds: list[float]
    """The headline figure of each round."""
    tokens_per_second: float
    verdicts: dict[Verdict, int]
    first_token_ms: list[float]
    """p50 and p99."""
    between_tokens_ms: list[float]
    """p50 and p99 of the gaps between chunks. A chunk may hold several tokens."""
    empty_chunks: int
    first_error: str | None

    @property
    def headline(self) -> float:
        return median(self.rounds)

    def ratios(self, other: "Figures") -> list[float]:
        return [a / b for a, b in zip(self.rounds, other.rounds, strict=True) if b]


def score(
    workload: str, load: str, server: str, rounds: Sequence[Sequence[Body]], runs: Sequence[Run]
) -> Figures:
    verdicts = [list(map(judge, b, run.replies)) for b, run in zip(rounds, runs, strict=True)]
    replies = [reply for run in runs for reply in run.replies]
    documents = schema_of(rounds[0][0]) is not None
    return Figures(
        workload,
        load,
        server,
        "valid documents/s" if documents else "tokens/s",
        [
            each.count("valid") / run.seconds if documents else run.tokens_per_second
            for each, run in zip(verdicts, runs, strict=True)
        ],
        median(run.tokens_per_second for run in runs),
        dict(Counter(verdict for each in verdicts for verdict in each)),
        _percentiles([reply.arrivals[0] for reply in replies if reply.arrivals]),
        _percentiles([b - a for reply in replies for a, b in pairwise(reply.arrivals)]),
        sum(reply.empty_chunks for reply in replies),
        next((reply.error for reply in replies if reply.error), None),
    )


def _percentiles(seconds: list[float]) -> list[float]:
    return (np.percentile(seconds, [50, 99]) * 1000).tolist() if seconds else []
