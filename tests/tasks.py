"""Task folders, as `endstop fit` writes them, with adapters that peft made."""

from pathlib import Path

from endstop.checkpoint.base_model import base_checkpoint
from endstop.checkpoint.hub import Checkpoint
from endstop.checkpoint.task_folder import write_task
from endstop.gateway.tasks.task import Task
from tests.worker.peft_adapters import save_adapter

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}, "urgent": {"type": ["boolean", "null"]}},
    "required": ["city", "urgent"],
}


def save_task(base, folder, adapter=None, **fields):
    """`base` is a model's folder. `adapter` has the options of a LoRA adapter, if there is one."""
    folder.mkdir(parents=True, exist_ok=True)
    if adapter is not None:
        save_adapter(base, folder, **adapter)
    defaults = {
        "model": base_checkpoint(Checkpoint(str(base), Path(base))),
        "method": "unfitted" if adapter is None else "adapter",
        "prompt": "Read: {text}",
        "structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True},
        "max_tokens": 60,
    }
    write_task(Task(**defaults | fields), folder)
    return folder


def save_tasks(base, folder):
    """A task with an adapter and one with an example, by the names to serve them under."""
    example = {"texts": ["To Paris"], "reply": '{"city": "Paris"}'}
    adapter = {"target_modules": ["q_proj", "down_proj"]}
    shown = {"method": "examples", "examples": [example]}
    return {
        "tuned": save_task(base, folder / "first", adapter, prompt="{text}"),
        "shown": save_task(base, folder / "second", prompt="{text}", **shown),
    }
