"""The names that a request may give as `model`."""

import time
from collections.abc import Mapping, Sequence
from typing import Protocol

from endstop.contract.errors import NotFound
from endstop.gateway.options import GatewayOptions
from endstop.gateway.protocol.reply_bodies import ModelCard, ModelList


class Models(Protocol):
    async def check(self, name: str | None) -> str | None:
        """The name for the rest of the request. A sidecar pins its default, which may change.

        Raises `NotFound` if the model is known not to be served.
        """

    def resolve(self, name: str | None) -> str:
        """The name to put in the reply."""

    def card(self, name: str) -> ModelCard: ...

    def listing(self) -> ModelList: ...


def no_such_model(name: str, served: Sequence[str]) -> NotFound:
    return NotFound(
        f"The model {name[:200]!r} does not exist. This server has {', '.join(served)}.",
        "model",
        "model_not_found",
    )


class ServedModels:
    """The names of the one model that our own workers run, its LoRA adapters and its tasks."""

    def __init__(self, options: GatewayOptions, tasks: Mapping[str, str] | None = None) -> None:
        """`tasks` has each task's fingerprint, by its name."""
        self._fingerprints = tasks or {}
        self._parents = {**dict.fromkeys(self._fingerprints), **options.adapters}
        self._names = (*options.model_names, *self._parents)
        self._max_model_len = options.max_model_len
        self._started = int(time.time())

    async def check(self, name: str | None) -> str | None:
        self.resolve(name)
        return name

    def resolve(self, name: str | None) -> str:
        names = self._names
        if name and name not in names:
            raise no_such_model(name, names)
        return name or names[0]

    def card(self, name: str) -> ModelCard:
        card: ModelCard = {
            "id": self.resolve(name),
            "object": "model",
            "created": self._started,
            "owned_by": "endstop",
            "max_model_len": self._max_model_len,
        }
        if name in self._parents:
            card["parent"] = self._parents[name] or self._names[0]
        if name in self._fingerprints:
            card["task_fingerprint"] = self._fingerprints[name]
        return card

    def listing(self) -> ModelList:
        return {"object": "list", "data": [self.card(name) for name in self._names]}
