"""Finds the tokenizer of an upstream's model, with which a sidecar makes prompts itself."""

from functools import cache
from typing import Any

from endstop.checkpoint.generation_config import FILE
from endstop.checkpoint.hub import find_checkpoint
from endstop.checkpoint.pretrained import read_chat_template
from endstop.checkpoint.tokenizers import load_tokenizer
from endstop.config.settings import ModelSettings, SidecarSettings
from endstop.contract.errors import StartupError
from endstop.gateway.prepare.chat.renderer import ChatRenderer
from endstop.gateway.prepare.tokenizer import AsyncTokenizer
from endstop.gateway.tools.syntax import syntax_of
from endstop.gateway.upstream.pool.discovery import Tokenizers


def upstream_tokenizers(settings: SidecarSettings) -> Tokenizers:
    """Loads a tokenizer that `--tokenizer` names at once, so that a mistake stops start-up."""
    options = settings.gateway
    given = None if settings.tokenizer in ("auto", "none") else settings.tokenizer

    @cache
    def load(name: str) -> ChatRenderer:
        checkpoint = find_checkpoint(name, None, with_code=False)
        model_type = checkpoint.read_json("config.json").get("model_type")
        template = settings.chat_template and read_chat_template(settings.chat_template)
        defaults = ModelSettings.model_construct(model=name)
        loaded = load_tokenizer(defaults, checkpoint, model_type, options, template)
        # While the upstream is still downloading, the hub cache may lack the chat template.
        if not (loaded.can_chat or given):
            raise StartupError(f"{name} has no chat template. Give one with --chat-template.")
        tokenizer = AsyncTokenizer(loaded.tokenizer)
        vocabulary = loaded.vocabulary(frozenset())
        return ChatRenderer(options, tokenizer, loaded.template(tokenizer), vocabulary)

    if given:
        load(given)
    parser = options.tool_call_parser
    syntax = None if parser == "auto" else syntax_of(parser)
    return Tokenizers(load, _read_generation_config, given, settings.tokenizer == "auto", syntax)


def _read_generation_config(name: str) -> dict[str, Any]:
    return find_checkpoint(name, None, with_code=False).read_json(FILE)
