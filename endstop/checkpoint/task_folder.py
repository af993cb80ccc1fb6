"""A task's folder, which holds task.json, and an adapter as PEFT saves it if the task has one."""

import json
from pathlib import Path

from pydantic import ValidationError

from endstop.contract.errors import StartupError
from endstop.gateway.tasks.task import FORMAT_VERSION, Task

TASK_FILE = "task.json"


def read_task(folder: Path) -> Task:
    try:
        stored = json.loads((folder / TASK_FILE).read_bytes())
    except OSError as error:
        raise StartupError(
            f"{folder} is not a task: can't read its {TASK_FILE}. {error.strerror}."
        ) from None
    except ValueError as error:
        raise StartupError(f"{folder / TASK_FILE} is not JSON: {error}") from None
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise StartupError(f"{folder} is not a task: its {TASK_FILE} has no format_version.")
    if version > FORMAT_VERSION:
        raise StartupError(f"The task {folder} is from a newer Endstop. Upgrade to use it.")
    try:
        return Task.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the root"
        raise StartupError(f"{folder / TASK_FILE} is wrong at {where}: {first['msg']}.") from None


def write_task(task: Task, folder: Path) -> None:
    (folder / TASK_FILE).write_text(task.model_dump_json(indent=2) + "\n", encoding="utf-8")
