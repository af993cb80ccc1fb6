"""A model's config, from transformers' config.json or from Mistral's params.json."""

import json
from pathlib import Path
from typing import Any

from endstop.contract.errors import StartupError
from endstop.worker.model.mistral_params import DEFAULT_CONTEXT, config_fields
from endstop.worker.options import ConfigFormat

CONFIG_FILES: dict[ConfigFormat, tuple[str, ...]] = {
    "auto": ("config.json", "params.json"),
    "hf": ("config.json",),
    "mistral": ("params.json",),
}
"""The files that each --config-format accepts, in order of preference."""


def config_file(folder: Path, config_format: ConfigFormat) -> str | None:
    return next((name for name in CONFIG_FILES[config_format] if (folder / name).exists()), None)


def read_config(folder: Path, config_format: ConfigFormat, max_model_len: int | None) -> Any:
    """`max_model_len` becomes the context only if no file states one."""
    from transformers import AutoConfig  # Importing it here lets a bad setting fail quickly.

    if config_file(folder, config_format) != "params.json":
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    beside = read_json(folder / "config.json")
    stated = (beside.get("text_config") or beside).get("max_position_embeddings")
    context = stated or max_model_len or DEFAULT_CONTEXT
    return AutoConfig.for_model(**config_fields(read_json(folder / "params.json"), context))


def read_json(path: Path) -> dict[str, Any]:
    """Return an empty dict if the file doesn't exist."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise StartupError(f"Can't read {path}: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content
