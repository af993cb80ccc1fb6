"""The LoRA adapters that the model has now, and the number by which its kernels know each."""

from collections import UserDict
from itertools import count

from endstop.contract.errors import NotFound
from endstop.worker.backend import TorchBackend
from endstop.worker.weights.adapters import Adapter


class AdapterTable(UserDict[str, int]):
    """Maps `Request.adapter` to `TokenSpan.adapter`. Only the step thread may change the table."""

    def __init__(self, backend: TorchBackend) -> None:
        self._backend = backend
        names = ["", *(name for name, _ in backend.options.adapters)]
        self.data = {name: number for number, name in enumerate(names)}
        self._ever_used = set(names)
        self.for_text_only: set[str] = set()
        """The adapters that change the vision tower, which runs without their terms."""

    def check(self, name: str) -> None:
        if name not in self.data:
            raise no_such_adapter(name)

    def add(self, adapter: Adapter) -> None:
        if adapter.name in self._ever_used:
            # Cached pages and draft statistics are keyed by the name, and outlive the adapter.
            raise ValueError(f"The adapter name {adapter.name!r} has been used before")
        number = next(each for each in count(1) if each not in self.data.values())
        self._backend.set_adapter(number, adapter.terms)
        self.data[adapter.name] = number
        self._ever_used.add(adapter.name)
        if adapter.changes_tower:
            self.for_text_only.add(adapter.name)

    def remove(self, name: str) -> None:
        self._backend.set_adapter(self.data.pop(name), {})


def no_such_adapter(name: str) -> NotFound:
    return NotFound(f"This worker has no LoRA adapter named {name!r}.", "model", "model_not_found")
