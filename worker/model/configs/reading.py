"""A model's config, from transformers' config.json, Mistral's params.json or a GGUF file."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from endstop.contract.errors import StartupError
from endstop.worker.model.configs.mistral_params import DEFAULT_CONTEXT, config_fields
from endstop.worker.options import ConfigFormat

if TYPE_CHECKING:
    from endstop.worker.weights.gguf.header import GgufHeader

CONFIG_FILES: dict[ConfigFormat, tuple[str, ...]] = {
    "auto": ("config.json", "params.json"),
    "hf": ("config.json",),
    "mistral": ("params.json",),
}
"""The files that each --config-format accepts, in order of preference."""


def config_file(folder: Path, config_format: ConfigFormat) -> str | None:
    return next((name for name in CONFIG_FILES[config_format] if (folder / name).exists()), None)


def read_config(checkpoint: Path, config_format: ConfigFormat, max_model_len: int | None) -> Any:
    """Read a folder or a GGUF file. `max_model_len` is the context only if no file states one."""
    if checkpoint.is_file():
        from endstop.worker.weights.gguf.header import read_header

        return gguf_config(read_header(checkpoint), config_format)
    from transformers import AutoConfig  # Importing it here lets a bad setting fail quickly.

    if config_file(checkpoint, config_format) != "params.json":
        return AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    beside = read_json(checkpoint / "config.json")
    stated = (beside.get("text_config") or beside).get("max_position_embeddings")
    context = stated or max_model_len or DEFAULT_CONTEXT
    return AutoConfig.for_model(**config_fields(read_json(checkpoint / "params.json"), context))


def gguf_config(header: "GgufHeader", config_format: ConfigFormat) -> Any:
    from endstop.worker.weights.gguf.config import gguf_config_fields

    if config_format != "auto":
        raise StartupError(f"{header.name} has its own config. Leave --config-format out.")
    fields = gguf_config_fields(header)
    from transformers import AutoConfig

    return AutoConfig.for_model(**fields)


def read_json(path: Path) -> dict[str, Any]:
    """Return an empty dict if the file doesn't exist."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise StartupError(f"Can't read {path}: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content
