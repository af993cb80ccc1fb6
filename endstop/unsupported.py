"""What is said about the flags and checkpoints that Endstop can't serve."""

import logging

from contract.errors import Unservable
from endstop.setting_kinds import flag
from endstop.settings import UnsupportedSettings

log = logging.getLogger("endstop")

_NEED_ANOTHER_ENGINE = {
    "tensor_parallel_size": "tensor parallelism",
    "pipeline_parallel_size": "pipeline parallelism",
    "enable_lora": "LoRA",
    "lora_modules": "LoRA",
    "quantization": "quantised weights",
}
_NO_TOOLS = "requests with tools are refused"
_WARNED = {
    "enable_auto_tool_choice": _NO_TOOLS,
    "tool_call_parser": _NO_TOOLS,
    "reasoning_parser": "reasoning stays in `content`, and a constraint covers the whole reply",
}


def with_advice(error: Unservable) -> str:
    """The line for a model or flag that the worker can't run."""
    return f"{error.message.rstrip('.')}. Serve it with vLLM instead."


def refuse_unsupported(settings: UnsupportedSettings) -> None:
    for name, field in UnsupportedSettings.model_fields.items():
        if getattr(settings, name) == field.default:
            continue
        if name in _NEED_ANOTHER_ENGINE:
            raise Unservable(f"{flag(name)}: Endstop doesn't support {_NEED_ANOTHER_ENGINE[name]}")
        log.warning("%s is not supported: %s.", flag(name), _WARNED[name])
