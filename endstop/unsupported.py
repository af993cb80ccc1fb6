"""What is said about the flags and checkpoints that Endstop can't serve."""

import logging

from contract.errors import StartupError, Unservable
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
_ONE_PROCESS = "Endstop runs as one process. Start several, and share grammars with --redis"
_REFUSED = {
    "api_key": "Endstop checks no key. Put a proxy that does in front of it",
    "ray": _ONE_PROCESS,
    "ray_address": _ONE_PROCESS,
    "replicas": _ONE_PROCESS,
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
        if name in _REFUSED:
            raise StartupError(f"{flag(name)} is not supported: {_REFUSED[name]}.")
        log.warning("%s is not supported: %s.", flag(name), _WARNED[name])
