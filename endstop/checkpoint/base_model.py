"""Which model a task was fitted to, and whether a checkpoint is that model."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from endstop.checkpoint.hub import Checkpoint
from endstop.contract.errors import StartupError
from endstop.gateway.tasks.task import BaseCheckpoint, Task
from endstop.worker.options import LoadFormat

RANDOM_WEIGHTS = "random"
"""The digest of the weights that `--load-format dummy` makes."""


def base_checkpoint(checkpoint: Checkpoint, load_format: LoadFormat = "auto") -> BaseCheckpoint:
    """Describes a loaded model for a task. Call this after the weights were fetched."""
    from endstop.checkpoint.weights_digest import weights_digest

    folder, digest = checkpoint.folder, RANDOM_WEIGHTS
    # A folder with its weights in two layouts has one digest, whichever of them is loaded.
    if load_format != "dummy":
        if not (files := checkpoint.weight_files("auto")):
            raise StartupError(f"{checkpoint.name} lacks some of its weights.")
        digest = weights_digest(files)
    # A GGUF file isn't resolved, since in the hub cache it is a link to a file with another name.
    here = folder.resolve() / checkpoint.path.relative_to(folder)
    name = checkpoint.name if checkpoint.commit else str(here)
    return BaseCheckpoint(name=name, revision=checkpoint.commit, weights_digest=digest)


def shared_base(tasks: Mapping[str, Task]) -> BaseCheckpoint:
    """Returns the first task's base model, and refuses tasks that were fitted to another."""
    (first, base), *others = ((name, task.model) for name, task in tasks.items())
    for name, other in others:
        same = other.weights_digest == base.weights_digest
        if not (same or _has_commit(other, base.name, base.revision)):
            raise StartupError(
                f"The task {first} was fitted to {_shown(base)}, and the task {name} to "
                f"{_shown(other)}, whose weights differ. A server runs one base model."
            )
    return base


@dataclass(frozen=True)
class LoadedBase:
    """The model that tasks will run on. Its digest is computed once, and only if a task asks."""

    checkpoint: Checkpoint
    load_format: LoadFormat

    @property
    def is_fetched(self) -> bool:
        return bool(self.checkpoint.weight_files(self.load_format))

    def check(self, tasks: Mapping[str, Task]) -> None:
        """Refuses a task that was fitted to other weights. Random weights take any task."""
        loaded = (self.checkpoint.name, self.checkpoint.commit)
        for name, task in tasks.items():
            if self.load_format != "dummy" and not _has_commit(task.model, *loaded):
                self._compare(name, task)

    def _compare(self, name: str, task: Task) -> None:
        if task.model.weights_digest != self._described.weights_digest:
            fitted, loaded = _shown(task.model), _shown(self._described)
            if fitted == loaded:
                problem = f"{fitted}, whose weights have changed since"
            else:
                problem = f"{fitted}, but the model is {loaded}, whose weights differ"
            raise StartupError(
                f"The task {name} was fitted to {problem}. "
                "Load the weights that it was fitted to, or fit it again."
            )

    @cached_property
    def _described(self) -> BaseCheckpoint:
        return base_checkpoint(self.checkpoint, self.load_format)


def _has_commit(base: BaseCheckpoint, name: str, commit: str | None) -> bool:
    """One commit has one set of weights in any layout of safetensors, and one for each GGUF tag."""
    same = base.revision == commit and base.name.partition(":")[2] == name.partition(":")[2]
    return bool(commit) and same and base.weights_digest != RANDOM_WEIGHTS


def _shown(base: BaseCheckpoint) -> str:
    commit = f" at {base.revision[:7]}" if base.revision else ""
    random = " with random weights" if base.weights_digest == RANDOM_WEIGHTS else ""
    return f"{base.name}{commit}{random}"
