"""The settings of `endstop fit`."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from endstop.config.base import Settings, flag
from endstop.config.batch_settings import BatchSettings, Encoding, Url
from endstop.config.settings import (
    ConstraintSettings,
    GrammarLimitSettings,
    ModelSettings,
    WorkerSettings,
)
from endstop.contract.errors import StartupError
from endstop.contract.setting_types import Count
from endstop.gateway.option_types import Key, Names


class FitRowSettings(Settings, section="The rows"):
    prompt: str | None = None
    """The user's message, with {column} for a cell and {{ }} for braces. The default is {text}."""
    image: Names = ()
    """Refused, since a task is fitted on text only."""
    system: str | None = None
    """The system message. By default a fitted task has a short one of its own."""
    max_tokens: Count | None = None
    """The most tokens in each reply."""
    encoding: Encoding | None = None
    """The input's encoding, such as cp1251 or shift_jis. Unicode and cp1252 need none."""
    sheet: str | None = None
    """The workbook's sheet to read. By default it is the one that has the columns."""


class FittingSettings(Settings, section="Fitting"):
    max_error: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of the values outside `review` that may be wrong, such as 0.05."""
    teacher: Url | None = Field(None, repr=False)
    """An OpenAI-compatible server, whose model labels the rows that have no label."""
    teacher_model: str | None = None
    """The teacher's model, if its server has several."""
    teacher_api_key: Key | None = Field(None, repr=False)
    """The API key of the teacher's server."""


class FitSettings(
    FitRowSettings,
    FittingSettings,
    ModelSettings,
    WorkerSettings,
    ConstraintSettings,
    GrammarLimitSettings,
):
    """The settings of `endstop fit`."""

    @model_validator(mode="after")
    def _refuse_images(self) -> Self:
        if self.image:
            raise StartupError(
                "A task is fitted on text only, so --image can't be given. `endstop batch` and "
                "`endstop eval` take it."
            )
        return self

    @model_validator(mode="after")
    def _check_teacher(self) -> Self:
        for name in ("teacher_model", "teacher_api_key"):
            if getattr(self, name) and not self.teacher:
                raise StartupError(f"{flag(name)} needs --teacher.")
        return self

    @property
    def job(self) -> BatchSettings:
        """The settings of a bulk job that asks the model about the rows."""
        return self._job({})

    @property
    def teacher_job(self) -> BatchSettings:
        model = {"model": self.teacher_model} if self.teacher_model else {}
        server = {"url": self.teacher, "api_key": self.teacher_api_key}
        return self._job(server | model | {"retry_failed": True})

    def _job(self, own: dict[str, Any]) -> BatchSettings:
        """No variable is read, since one that is meant for `endstop batch` would change the fit."""
        shared = self.model_fields_set & BatchSettings.model_fields.keys()
        given = {name: getattr(self, name) for name in shared - ({"model"} if own else set())}
        return BatchSettings.model_construct(**given | own)
