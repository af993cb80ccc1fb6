"""A task's folder appears whole, or not at all."""

import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from endstop.batch.files import reporting_os_errors
from endstop.checkpoint.task_folder import TASK_FILE, read_task, write_task
from endstop.contract.errors import StartupError
from endstop.gateway.tasks.task import Task
from endstop.worker.weights.adapters import CONFIG_FILE, WEIGHTS_FILE

_ADAPTER_FILES = (CONFIG_FILE, WEIGHTS_FILE)


def check_output(output: Path) -> None:
    """An earlier task may be replaced, but nothing else."""
    if not output.exists():
        return
    if not output.is_dir():
        raise StartupError(f"--output {output} is a file, and a task is a folder.")
    names = {each.name for each in output.iterdir()}
    if others := names - ({TASK_FILE, *_ADAPTER_FILES} if TASK_FILE in names else set()):
        raise StartupError(f"--output {output} holds {min(others)!r}. Give a new folder.")
    if names:
        read_task(output)


@contextmanager
def staging(output: Path) -> Iterator[Path]:
    """Yields a hidden folder beside `output`, which is gone afterwards unless it was published."""
    with reporting_os_errors(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        outer = TemporaryDirectory(prefix=f".{output.name}-", dir=output.parent)
    with outer:
        (folder := Path(outer.name, "new")).mkdir()
        yield folder


def publish(task: Task, staged: Path, output: Path) -> None:
    check_output(output)
    with reporting_os_errors(output):
        write_task(task, staged)
        for path in (staged / name for name in _ADAPTER_FILES):
            if task.method == "adapter":
                # Safetensors makes a file that only its owner can read.
                shutil.copymode(staged / TASK_FILE, path)
            else:
                path.unlink(missing_ok=True)
        # Ctrl-C between the two renames would lose the earlier task. The fit is as good as done.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        if output.exists():
            output.rename(staged.with_name("earlier"))
        staged.rename(output)
