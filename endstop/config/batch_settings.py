"""The settings of `endstop batch`: a job's own, and those of the model that it may load."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, HttpUrl, model_validator

from endstop.config.base import Settings
from endstop.config.settings import InferenceSettings, RaySettings, ServeSettings
from endstop.contract.errors import StartupError
from endstop.contract.setting_types import Count
from endstop.gateway.option_types import FromJson, Key, Names

LOCAL_TASK = "of this job"
"""The name of --task in a model that the job loads. An error reads "The task of this job ..."."""
Url = Annotated[str, AfterValidator(lambda url: str(HttpUrl(url)))]


def _check_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("Python has no such encoding. Give one such as utf-8 or cp1252") from None
    return name


Encoding = Annotated[str, AfterValidator(_check_encoding)]


class RowSettings(Settings, section="What to ask of each row"):
    prompt: str | None = None
    """The user's message, with {column} for a cell and {{ }} for braces. The default is {text}."""
    image: Names = ()
    """Columns whose cells name an image or a PDF to send. A path is relative to the input file."""
    system: str | None = None
    """The system message, which is the same for every row."""
    source: str | None = None
    """The text that quotes come from, such as {body}. By default it is the prompt's cells."""
    id: str | None = None
    """The column to copy to each line's `id`."""
    keep: Names = ()
    """More columns to copy to the output."""
    paths_as_text: bool = False
    """Send cells that only name an image or a document, for a job that is about the names."""
    max_tokens: Count | None = None
    """The most tokens in each reply."""
    show_schema: bool | None = None
    """Show the model the whole schema, or none of it. By default the model gets a few notes."""
    stop_repetition: bool = False
    """End a string or list in which the model repeats itself."""
    request: Annotated[dict[str, Any] | None, FromJson] = None
    """JSON with more fields for every request. `temperature` is 0 unless this says otherwise."""
    review_below: Annotated[float, Field(ge=0, le=1)] = 0
    """List values whose confidence is below this in `review`, beside the overruled values."""


class JobSettings(RaySettings, section="Job"):
    encoding: Encoding | None = None
    """The input's encoding, such as cp1251 or shift_jis. Unicode and cp1252 need none."""
    sheet: str | None = None
    """The workbook's sheet to read. By default it is the one that has the columns."""
    retry_failed: bool = False
    """Redo the rows that failed in an earlier run, and those with values that were closed."""
    concurrency: Count | None = None
    """The rows in flight for each model. The default is twice --max-num-seqs, or 64 with --url."""
    url: Url | None = Field(None, repr=False)
    """Send the rows to this server, and load no model."""
    api_key: Key | None = Field(None, repr=False)
    """The API key of the server at --url."""
    replicas: Count | None = None
    """The copies of the model on Ray Data. The default is one per GPU, or else one per node."""


class JobTaskSettings(Settings, section="A fitted task"):
    task: str | None = Field(None, min_length=1)
    """The folder of a task from `endstop fit`, in place of the model, the schema and the prompt."""


class BatchSettings(RowSettings, JobTaskSettings, JobSettings, InferenceSettings):
    """The settings of `endstop batch` and `endstop eval`."""

    @model_validator(mode="after")
    def _check_placement(self) -> Self:
        if self.url and self.on_ray:
            raise StartupError("--url can't be used with --ray or --ray-address.")
        if (self.replicas or 1) > 1 and not self.on_ray:
            raise StartupError("--replicas above 1 needs --ray or --ray-address.")
        for name in ("prompt", "system", "source") if self.task else ():
            if getattr(self, name) is not None:
                raise StartupError(f"--task has its own prompt. Leave out --{name}.")
        if self.task and self.image:
            raise StartupError("A fitted task reads only text. Leave out --image or --task.")
        return self

    @property
    def task_folder(self) -> Path | None:
        return Path(self.task).expanduser().absolute() if self.task else None

    @property
    def serving(self) -> ServeSettings:
        """The settings of the model that the job loads."""
        given = {name: getattr(self, name) for name in self._given_for_model}
        return ServeSettings.read(**given, task={LOCAL_TASK: self.task_folder} if self.task else ())

    def without_effect(self) -> list[str]:
        return sorted(self._given_for_model - {"model"}) if self.url else []

    @property
    def _given_for_model(self) -> set[str]:
        return self.model_fields_set & InferenceSettings.model_fields.keys()
