"""Chooses between transformers' tokenizer and mistral-common's, and loads it.

Each library is imported only once it is chosen, since that takes seconds.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from endstop.checkpoint.hub import Checkpoint, GgufCheckpoint, find_checkpoint, first_line
from endstop.config.settings import ModelSettings
from endstop.contract.errors import StartupError
from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.options import GatewayOptions
from endstop.gateway.prepare.chat.chat_template import ChatTemplate, Template
from endstop.gateway.prepare.tokenizer import Tokenizer
from endstop.grammar_cache.decode.token_bytes import read_vocabulary

# Only its name gives the version of a SentencePiece file, as in tokenizer.model.v3.
_VERSIONED = re.compile(r".*\.model\.v(\d+)(?:m\d+)?")
_UNVERSIONED = "tokenizer.model"


@dataclass(frozen=True)
class ModelTokenizer:
    tokenizer: Tokenizer
    vocabulary: Callable[[frozenset[int]], Vocabulary]
    """Builds the vocabulary, given the EOS token ids."""
    template: Callable[..., Template]
    """Takes the `AsyncTokenizer`, and the image processor as `images` if the model has one."""
    can_chat: bool


def load_tokenizer(
    settings: ModelSettings,
    model: Checkpoint,
    model_type: str | None,
    options: GatewayOptions,
    chat_template: str | None = None,
) -> ModelTokenizer:
    """`chat_template` is Jinja source to use in place of the tokenizer's own template."""
    if settings.tokenizer not in (None, settings.model):
        model = find_checkpoint(
            str(settings.tokenizer), None, settings.trust_remote_code, settings.download_dir
        )
    mode = settings.tokenizer_mode
    if mode == "mistral" or (mode == "auto" and _has_only_mistral_files(model, model_type)):
        if chat_template or options.default_chat_template_kwargs:
            flag = "--chat-template" if chat_template else "--default-chat-template-kwargs"
            raise StartupError(
                f"{flag} needs --tokenizer-mode hf: mistral-common makes its own prompts."
            )
        return _load_mistral(model, options)
    if isinstance(model, GgufCheckpoint):
        tokenizer, vocabulary = _load_gguf(model)
    else:
        tokenizer = _load_transformers(model, model_type, settings.trust_remote_code)
        vocabulary = partial(read_vocabulary, tokenizer)
    if chat_template:
        _check_chat_template(tokenizer, chat_template)
    elif not tokenizer.chat_template:
        # A multimodal model may keep its template with its processor, where no tokenizer looks.
        tokenizer.chat_template = model.read_json("chat_template.json").get("chat_template")
    parser = options.tool_call_parser
    template = partial(ChatTemplate, override=chat_template, tool_call_parser=parser)
    can_chat = bool(chat_template or tokenizer.chat_template)
    return ModelTokenizer(tokenizer, vocabulary, template, can_chat)


def _has_only_mistral_files(model: Checkpoint, model_type: str | None) -> bool:
    converts = model.has(_UNVERSIONED) and model.has("tokenizer_config.json")
    if model.has("tokenizer.json") or converts or not (file := _mistral_file(model.path)):
        return False
    # Other families have a tokenizer.model too, and mustn't get Mistral's prompts.
    return file.name != _UNVERSIONED or model_type in ("mistral", "mixtral")


def _mistral_file(folder: Path) -> Path | None:
    """Returns the Tekken file if there is one, and otherwise the latest SentencePiece file."""
    versions = {
        path: int(found[1])
        for path in sorted(folder.glob("*.model.v*"))
        if (found := _VERSIONED.fullmatch(path.name))
    }
    candidates = (
        *sorted(folder.glob("tekken*.json")),
        *sorted(versions, key=lambda path: -versions[path]),
        folder / _UNVERSIONED,
    )
    return next((path for path in candidates if path.is_file()), None)


def _load_mistral(model: Checkpoint, options: GatewayOptions) -> ModelTokenizer:
    if not (file := _mistral_file(model.path)):
        raise StartupError(
            f"{model.name} has no tekken.json or tokenizer.model for --tokenizer-mode mistral."
        )
    from endstop.gateway.prepare.chat.mistral_template import MistralTemplate, call_syntax
    from endstop.gateway.prepare.mistral_tokenizer import MistralTokenizer

    try:
        tokenizer = MistralTokenizer(file)
    except Exception as error:
        cause = repr(error) if isinstance(error, LookupError) else first_line(error)
        raise StartupError(f"Can't load the {file.name} of {model.name}: {cause:.300}") from None
    # mistral-common reads an unversioned file as v1, which spells [INST] out as text.
    if file.name == _UNVERSIONED and tokenizer.has_control("[INST]"):
        raise StartupError(
            f"The {file.name} of {model.name} is later than v1. mistral-common needs the version "
            f"in its name, such as {file.name}.v3."
        )
    syntax = call_syntax(tokenizer, options.tool_call_parser)
    template = partial(MistralTemplate, tokenizer, syntax)
    return ModelTokenizer(tokenizer, tokenizer.vocabulary, template, can_chat=True)


def _load_gguf(model: GgufCheckpoint) -> tuple[Any, Callable[[frozenset[int]], Vocabulary]]:
    from endstop.checkpoint.gguf.tokenizer import gguf_tokenizer, gguf_vocabulary

    try:
        tokenizer = gguf_tokenizer(model.header)
    except StartupError:
        raise
    except Exception as error:
        cause = repr(error) if isinstance(error, LookupError) else first_line(error)
        raise StartupError(f"Can't load the tokenizer of {model.name}: {cause:.300}") from None
    return tokenizer, partial(gguf_vocabulary, model.header, tokenizer)


def _load_transformers(model: Checkpoint, model_type: str | None, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    from endstop.checkpoint.tekken import fix_tekken_regex

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(
            model.folder,
            trust_remote_code=trust_remote_code,
            # By default, transformers hands a folder that has a tekken.json to mistral-common.
            mistral_format=False,
            # By default, transformers warns of the regex that `fix_tekken_regex` corrects.
            fix_mistral_regex=False,
        )
    except Exception as error:
        cause = first_line(error)
        if "trust_remote_code" in str(error):
            cause = "it needs --trust-remote-code."
        elif (file := _mistral_file(model.folder)) and file.name != _UNVERSIONED:
            cause = f"{cause.rstrip('.: ')}. Its {file.name} is for --tokenizer-mode mistral."
        raise StartupError(f"Can't load the tokenizer of {model.name}: {cause}") from None
    # With no files to read, transformers makes a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise StartupError(f"{model.name} has no tokenizer. Name one with --tokenizer.")
    fix_tekken_regex(tokenizer, model_type)
    return tokenizer


def _check_chat_template(tokenizer: Any, template: str) -> None:
    messages = [{"role": "user", "content": "Hello"}]
    try:
        tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(f"--chat-template, line {error.lineno}: {error.message}") from None
    except (jinja2.TemplateError, TypeError, ValueError):
        pass  # A valid template may refuse this conversation.
