"""What a worker tells gateways about its model, so that they can make prompts for it."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, Self

from endstop.assembly import ModelAssets
from endstop.config.settings import (
    LoraSettings,
    ModelSettings,
    PromptSettings,
    ServeSettings,
    TemplateSettings,
)
from endstop.contract.errors import Unavailable

_GROUPS = (ModelSettings, PromptSettings, TemplateSettings, LoraSettings)
_SETTINGS = {name for group in _GROUPS for name in group.model_fields} - {"seed"}
_SETTINGS |= {"tool_call_parser", "max_model_len", "quantization"}


class Superseded(Unavailable):
    """The request was prepared for a model that this worker, or every worker, doesn't have."""

    def __init__(self, message: str = "The model was replaced. Send the request again.") -> None:
        super().__init__(message)


@dataclass(frozen=True)
class WorkerModel:
    identity: str
    """A hash of the model, its commit, its vocabulary and every setting that shapes a prompt."""
    vocabulary: str
    settings: dict[str, Any]
    max_model_len: int
    """The context length that fits in this worker. It isn't part of the identity."""

    @classmethod
    def of(cls, settings: ServeSettings, model: ModelAssets, max_model_len: int = 0) -> Self:
        values = settings.model_dump(mode="json", include=_SETTINGS)
        values["revision"] = model.checkpoint.commit
        vocabulary = model.vocabulary.fingerprint
        digest = hashlib.sha256(json.dumps([values, vocabulary], sort_keys=True).encode())
        return cls(digest.hexdigest(), vocabulary, values, max_model_len)

    def over(self, own: ServeSettings) -> ServeSettings:
        """Returns a gateway's settings, with the worker's values for those that go with a model."""
        theirs = ServeSettings.read(**self.settings)
        return own.model_copy(update={name: getattr(theirs, name) for name in self.settings})
