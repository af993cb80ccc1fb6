"""A checkpoint's config and vocabulary, and a chat template given in place of its own."""

import os
from pathlib import Path
from typing import Any

from endstop.checkpoint.generation_config import token_ids
from endstop.checkpoint.hub import Checkpoint, GgufCheckpoint, first_line
from endstop.checkpoint.tokenizers import ModelTokenizer
from endstop.contract.errors import StartupError, Unservable
from endstop.contract.vocabulary import Vocabulary
from endstop.worker.model.configs.reading import CONFIG_FILES, config_file, gguf_config, read_config
from endstop.worker.options import ConfigFormat


def load_config(
    model: Checkpoint, config_format: ConfigFormat = "auto", max_model_len: int | None = None
) -> Any:
    try:
        if isinstance(model, GgufCheckpoint):
            return gguf_config(model.header, config_format)
        _check_config_file(model, config_format)
        return read_config(model.folder, config_format, max_model_len)
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"Can't load the config of {model.name}: {first_line(error)}") from None


def _check_config_file(model: Checkpoint, config_format: ConfigFormat) -> None:
    if not (file := config_file(model.folder, config_format)):
        if model.read_json("adapter_config.json"):
            raise StartupError(
                f"{model.name} is a LoRA adapter. Serve its base model, with "
                f"--enable-lora --lora-modules NAME={model.name}"
            )
        asked = "" if config_format == "auto" else f" for --config-format {config_format}"
        raise StartupError(
            f"{model.name} has no {' or '.join(CONFIG_FILES[config_format])}{asked}."
        )
    if model.read_json("hf_quant_config.json"):
        raise Unservable(f"{model.name} is quantised with ModelOpt, which the worker can't run")
    if file == "config.json":
        kind = model.read_json(file).get("model_type")
        # This import takes seconds, and a bad setting should be reported before it.
        from transformers import CONFIG_MAPPING

        if str(kind) not in CONFIG_MAPPING:
            raise Unservable(
                f"{model.name} has the architecture {kind!r}, which transformers lacks"
            )


def load_vocabulary(
    loaded: ModelTokenizer, config: Any, generation_eos: frozenset[int]
) -> Vocabulary:
    """The EOS ids come from the tokenizer, the model's config and the generation config."""
    sources = (loaded.tokenizer, config, config.get_text_config())
    ids = (token_ids(getattr(source, "eos_token_id", None)) for source in sources)
    return loaded.vocabulary(frozenset(i for i in generation_eos.union(*ids) if i >= 0))


def read_chat_template(value: str) -> str:
    """As in vLLM, the value is a path if that file exists, and otherwise the template itself."""
    path = os.path.expanduser(value)
    if not os.path.exists(path) and "{" in value:
        return value
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--chat-template: {error}") from None
