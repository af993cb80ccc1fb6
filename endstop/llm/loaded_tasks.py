"""The tasks that calls have named by their folders, each loaded when it is first needed."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from endstop.assembly import ModelAssets, add_task, remove_task
from endstop.batch.inputs.stamps import StampedFile
from endstop.checkpoint.tasks import task_files
from endstop.contract.errors import StartupError
from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.tasks.task import Task

if TYPE_CHECKING:
    from endstop.worker.engine import Engine

MAX_IDLE_TASKS = 16


@dataclass(frozen=True)
class TaskLease:
    """A task stays loaded for as long as anything refers to its lease."""

    name: str
    task: Task


@dataclass(frozen=True)
class _Version:
    """A folder's files as they were at one time. A task that is fitted again is a new version."""

    folder: Path
    files: tuple[StampedFile, ...]


def _version_of(folder: Path) -> _Version:
    return _Version(folder, tuple(map(StampedFile.of, task_files(folder))))


class LoadedTasks:
    """Use this only on the model's loop."""

    def __init__(self, model: ModelAssets, engine: "Engine", pipeline: Pipeline[Any]) -> None:
        self._model, self._engine, self._pipeline = model, engine, pipeline
        self._names: dict[_Version, str] = {}
        """The most recently used version is last."""
        self._leases = WeakValueDictionary[str, TaskLease]()
        self._lock = asyncio.Lock()

    async def lease(self, folder: Path) -> TaskLease:
        async with self._lock:
            version = _version_of(folder)
            name = self._names.pop(version, None) or await self._load(version)
            self._names[version] = name
            return self._leases.setdefault(name, TaskLease(name, self._pipeline.tasks[name]))

    async def _load(self, version: _Version) -> str:
        idle = [each for each, name in self._names.items() if name not in self._leases]
        for each in idle:
            if each.folder == version.folder or each not in idle[-MAX_IDLE_TASKS:]:
                await remove_task(self._engine, self._pipeline, self._names.pop(each))
        name = await add_task(self._model, self._engine, self._pipeline, version.folder)
        if _version_of(version.folder) != version:
            await remove_task(self._engine, self._pipeline, name)
            raise StartupError(f"The task {version.folder} changed while it was being read.")
        return name
