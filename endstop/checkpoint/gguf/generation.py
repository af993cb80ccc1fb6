"""A GGUF file's end tokens and sampling defaults, as a generation_config.json would give them."""

from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType

from endstop.worker.weights.gguf.header import StringArray

_SAMPLING = "general.sampling."
_RENAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
# A file has room for one end token of each kind, so llama.cpp also knows these by their text.
_ENDS = frozenset({
    "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>",
    "<end_of_turn>", "<｜end▁of▁sentence｜>",
})  # fmt: skip
# In some vocabularies these are ordinary text, such as the HTML tag in Qwen's and Gemma's.
_ENDS_IF_CONTROL = frozenset({"</s>", "<eos>"})


def generation_config_of(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A key that has no counterpart keeps its name, so that the start-up warning lists it."""
    config: dict[str, Any] = {}
    for key, value in metadata.items():
        if key.startswith(_SAMPLING) and (value or key == f"{_SAMPLING}temp"):
            config[_RENAMES.get(name := key.removeprefix(_SAMPLING), name)] = value
    if (suppressed := metadata.get("tokenizer.ggml.suppress_tokens")) is not None:
        config["suppress_tokens"] = suppressed.tolist()
    return config | {"eos_token_id": sorted(end_tokens(metadata, *typed_tokens(metadata)))}


def typed_tokens(metadata: Mapping[str, Any]) -> tuple[list[str], list[int]]:
    """Returns each token's text and its `TokenType`. Both are empty if there is no vocabulary."""
    tokens = metadata.get("tokenizer.ggml.tokens", StringArray(b"")).decode()
    types = metadata.get("tokenizer.ggml.token_type")
    return tokens, [TokenType.NORMAL] * len(tokens) if types is None else types.tolist()


def end_tokens(metadata: Mapping[str, Any], tokens: Sequence[str], types: list[int]) -> set[int]:
    stated = (metadata.get(f"tokenizer.ggml.{kind}_token_id", -1) for kind in ("eos", "eot", "eom"))
    return {token for token in stated if token in range(len(tokens))} | {
        token
        for token, (text, kind) in enumerate(zip(tokens, types, strict=False))
        if text in _ENDS or (text in _ENDS_IF_CONTROL and kind == TokenType.CONTROL)
    }
