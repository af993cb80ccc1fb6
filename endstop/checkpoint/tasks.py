"""The fitted tasks that the settings name."""

from collections.abc import Mapping
from pathlib import Path

from endstop.checkpoint.base_model import shared_base
from endstop.checkpoint.task_folder import TASK_FILE, read_task
from endstop.config.settings import ServeSettings
from endstop.config.task_folders import TaskFolder
from endstop.contract.errors import StartupError
from endstop.gateway.tasks.task import Task


def task_folders(settings: ServeSettings) -> dict[str, Path]:
    return {each.name: Path(each.path).expanduser() for each in settings.task}


def task_files(folder: Path) -> list[Path]:
    """The files that serving reads. A task without an adapter has only the first."""
    from endstop.worker.weights.adapters import CONFIG_FILE, WEIGHTS_FILE

    return [folder / name for name in (TASK_FILE, CONFIG_FILE, WEIGHTS_FILE)]


def with_absolute_folders(settings: ServeSettings) -> ServeSettings:
    """Returns settings that mean the same in a process with another working directory."""
    folders = task_folders(settings).items()
    tasks = tuple(TaskFolder(name=name, path=str(folder.absolute())) for name, folder in folders)
    return settings.model_copy(update={"task": tasks})


def read_tasks(settings: ServeSettings) -> dict[str, Task]:
    return {name: read_task(folder) for name, folder in task_folders(settings).items()}


def task_adapters(
    settings: ServeSettings, tasks: Mapping[str, Task]
) -> tuple[tuple[str, Path], ...]:
    """Returns the name and folder of each task that has an adapter."""
    folders = task_folders(settings)
    return tuple((name, folders[name]) for name, task in tasks.items() if task.method == "adapter")


def with_base_model(settings: ServeSettings) -> ServeSettings:
    """Returns the settings with the tasks' base model, if they name no model themselves."""
    if not settings.model_is_from_tasks:
        return settings
    tasks = read_tasks(settings)
    base = shared_base(tasks)
    if Path(base.name).is_absolute() and not Path(base.name).exists():
        kind = "file" if base.name.endswith(".gguf") else "folder"
        raise StartupError(
            f"The task {next(iter(tasks))} was fitted to the {kind} {base.name}, which isn't here. "
            "Give a copy of that model with --model."
        )
    found = {"model": base.name, "revision": settings.revision or base.revision}
    settings = settings.model_copy(update=found)
    for name in (*tasks, *(module.name for module in settings.lora_modules)):
        if name in settings.model_names:
            raise StartupError(f"{name} is a name of the base model. Choose another.")
    return settings
