"""Fixes a tokenizer.json that has Mistral's Tekken vocabulary, but splits text as Llama 3 does.

Transformers' converter once wrote Llama's regex, as for Mistral Small 3.1 and its descendants.
Transformers' own remedy, `fix_mistral_regex`, goes by config.json and not by the tokenizer. It
would alter a Mistral model that has another vocabulary, and miss one saved by transformers 5.
"""

import json
from typing import Any

from tokenizers import Regex, pre_tokenizers

PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
"""The regex that tekken.json has."""
_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
"""The converter's regex starts with this text."""
_CONTROL_TOKENS = 1000
_MISTRALS = ("mistral", "ministral", "mixtral", "pixtral", "voxtral")


def fix_tekken_regex(tokenizer: Any, model_type: str | None) -> None:
    """Changes only Mistral's models. Another family may have been trained with the wrong regex."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or (model_type and not model_type.startswith(_MISTRALS)):
        return
    if not (_is_tekken(backend) and isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence)):
        return
    for index, step in enumerate(json.loads(backend.pre_tokenizer.__getstate__())["pretokenizers"]):
        if step.get("pattern", {}).get("Regex", "").startswith(_CONTRACTIONS):
            backend.pre_tokenizer[index] = pre_tokenizers.Split(Regex(PATTERN), "isolated")


def _is_tekken(backend: Any) -> bool:
    """Tekken has the 256 bytes, in order, straight after its control tokens."""
    printable = range(ord("!"), ord("~") + 1)
    return all(backend.token_to_id(chr(byte)) == _CONTROL_TOKENS + byte for byte in printable)
