"""Finds the tokenizer of an upstream's model, with which a sidecar makes prompts itself."""

from functools import cache
from types import SimpleNamespace

from endstop.config.settings import ModelSettings, SidecarSettings
from endstop.gateway.options import GatewayOptions
from endstop.gateway.prepare.chat.prompter import Prompter
from endstop.gateway.prepare.tokenizer import AsyncTokenizer
from endstop.gateway.upstream.fleet import Tokenizers


def upstream_tokenizers(settings: SidecarSettings, options: GatewayOptions) -> Tokenizers:
    """One that `--tokenizer` names is loaded now, so that a mistake stops the start."""

    @cache
    def load(name: str) -> Prompter:
        # These imports take seconds.
        from endstop.checkpoint.hub import find_checkpoint
        from endstop.checkpoint.pretrained import read_chat_template
        from endstop.checkpoint.tokenizers import load_tokenizer

        checkpoint = find_checkpoint(name, None, with_code=False)
        loaded = load_tokenizer(
            ModelSettings.model_construct(model=name),
            checkpoint,
            SimpleNamespace(model_type=checkpoint.read_json("config.json").get("model_type")),
            settings.chat_template and read_chat_template(settings.chat_template),
            settings.tool_call_parser,
            settings.default_chat_template_kwargs,
        )
        tokenizer = AsyncTokenizer(loaded.tokenizer)
        vocabulary = loaded.vocabulary(frozenset())
        return Prompter(options, tokenizer, loaded.template(tokenizer), vocabulary)

    if settings.tokenizer == "auto":
        return Tokenizers(find=load)
    return Tokenizers(given=None if settings.tokenizer == "none" else load(settings.tokenizer))
