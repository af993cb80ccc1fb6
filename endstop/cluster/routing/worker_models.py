"""What a worker tells gateways about its model, so that they can make prompts for it."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from endstop.assembly import ModelAssets
from endstop.checkpoint.tasks import task_adapters, task_files
from endstop.config.settings import (
    LoraSettings,
    ModelSettings,
    PromptSettings,
    ServeSettings,
    TemplateSettings,
)
from endstop.contract.errors import Unavailable
from endstop.gateway.tasks.task import Task

_GROUPS = (ModelSettings, PromptSettings, TemplateSettings, LoraSettings)
_GATEWAYS_OWN = {"seed", "max_image_pixels", "allowed_media_domains"}
_SETTINGS = {name for group in _GROUPS for name in group.model_fields} - _GATEWAYS_OWN
_SETTINGS |= {"language_model_only", "mm_processor_kwargs"}
_SETTINGS |= {"tool_call_parser", "max_model_len", "quantization"}


class Superseded(Unavailable):
    """The request was prepared for a model that this worker, or every worker, doesn't have."""

    def __init__(self, message: str = "The model was replaced. Send the request again.") -> None:
        super().__init__(message)


@dataclass(frozen=True)
class WorkerModel:
    identity: str
    """A hash of the model, its commit, vocabulary and tasks, and what else shapes a prompt."""
    vocabulary: str
    settings: dict[str, Any]
    max_model_len: int
    """The context length that fits in this worker. It isn't part of the identity."""
    tasks: dict[str, str] = field(default_factory=dict)
    """Each task as JSON, so that a gateway needs no folder and has just what the worker has."""

    @classmethod
    def of(cls, settings: ServeSettings, model: ModelAssets, max_model_len: int = 0) -> Self:
        values = settings.model_dump(mode="json", include=_SETTINGS)
        values |= {"model": model.checkpoint.name, "revision": model.checkpoint.commit}
        vocabulary = model.vocabulary.fingerprint
        tasks = {
            name: each.model_dump_json(exclude={"report"}) for name, each in model.tasks.items()
        }
        # A worker that starts after a task was fitted again has another model than its peers.
        adapters = {name: _digest(folder) for name, folder in task_adapters(settings, model.tasks)}
        parts = json.dumps([values, vocabulary, tasks, adapters], sort_keys=True)
        identity = hashlib.sha256(parts.encode()).hexdigest()
        return cls(identity, vocabulary, values, max_model_len, tasks)

    @property
    def assets_key(self) -> str:
        """Equal for models that differ only in their tasks."""
        return json.dumps([self.settings, self.vocabulary], sort_keys=True)

    def read_tasks(self) -> dict[str, Task]:
        return {name: Task.model_validate_json(text) for name, text in self.tasks.items()}

    def over(self, own: ServeSettings) -> ServeSettings:
        """Returns a gateway's settings, with the worker's values for those that go with a model."""
        theirs = ServeSettings.read(**self.settings)
        return own.model_copy(update={name: getattr(theirs, name) for name in self.settings})


def _digest(task_folder: Path) -> list[str]:
    digests = []
    for path in task_files(task_folder):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests
