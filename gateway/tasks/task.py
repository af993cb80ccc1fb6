"""What `endstop fit` learnt, as it is stored in a task's task.json."""

import hashlib
from collections.abc import Mapping
from typing import Any, Final, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, computed_field, model_validator

from endstop.contract import placeholders
from endstop.gateway.protocol.request_bodies import StructuredOutputs

FORMAT_VERSION: Final = 2
SHAPES = ("json", "regex", "choice", "grammar", "structural_tag")
"""The keys of `structured_outputs` that may hold a task's constraint."""
Method = Literal["unfitted", "examples", "adapter"]


class BaseCheckpoint(BaseModel, frozen=True):
    name: str
    """The model's name on the hub, or its folder."""
    revision: str | None = None
    """The commit on the hub, if the model came from there."""
    weights_digest: str
    """Identifies the weights, whatever name or folder a copy of them has."""


class Example(BaseModel, frozen=True):
    texts: tuple[str, ...]
    """The row's cells, in the order of the prompt's columns."""
    reply: str


class Scale(BaseModel, frozen=True):
    """Maps the model's confidence to the chance of being right, by Platt scaling."""

    slope: FiniteFloat = Field(gt=0)
    intercept: FiniteFloat
    offsets: dict[str, FiniteFloat] = {}
    """What each field adds to the intercept. The items of a list are one field, as in /tags/*."""


class Calibration(BaseModel, frozen=True):
    """How the confidence of one kind of value is reported."""

    scale: Scale | None = None
    """None leaves the model's confidence as it is."""
    review_below: FiniteFloat = 0
    """A value needs review if its confidence, before scaling, is below this. Over 1, all do."""


class Task(BaseModel, frozen=True):
    format_version: Literal[1, 2] = FORMAT_VERSION
    model: BaseCheckpoint
    method: Method
    prompt: str
    """The user's message, with {column} for a cell."""
    system: str | None = None
    structured_outputs: dict[str, Any]
    """The user's constraint and its options, as a request would give them."""
    max_tokens: int | None = Field(None, ge=1)
    examples: tuple[Example, ...] = ()
    drops_guesses: bool = False
    """Whether an overruled quote becomes null, where it may be. Version 1 has no such field."""
    values: Calibration = Calibration()
    nulls: Calibration = Calibration()
    """Nulls are calibrated apart, so that many easy ones can't hide errors among other values."""
    report: dict[str, Any] = {}
    """The scores and the guarantee that the fit printed. Serving doesn't read it."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def holds_training_rows(self) -> bool:
        return bool(self.examples)

    @property
    def columns(self) -> list[str]:
        return placeholders.columns_in(self.prompt)

    @property
    def fingerprint(self) -> str:
        """Tells two fits apart. An adapter's weights show in it only through the calibration."""
        return hashlib.sha256(self.model_dump_json(exclude={"report"}).encode()).hexdigest()[:16]

    @model_validator(mode="after")
    def _check(self) -> Self:
        StructuredOutputs.model_validate(self.structured_outputs)
        if not any(self.structured_outputs.get(name) is not None for name in SHAPES):
            raise ValueError("structured_outputs has no constraint")
        if not self.columns:
            raise ValueError("The prompt names no column")
        if any(len(each.texts) != len(self.columns) for each in self.examples):
            raise ValueError("An example doesn't have one text for each of the prompt's columns")
        return self


def fingerprints(tasks: Mapping[str, Task]) -> dict[str, str]:
    return {name: task.fingerprint for name, task in tasks.items()}
