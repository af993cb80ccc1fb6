"""Wraps a mistral-common tokenizer in the part of transformers' interface that we use."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mistral_common.tokens.tokenizers import image, mistral

from endstop.contract.errors import BadRequest
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar_cache.decode.token_bytes import read_mistral_vocabulary


class MistralTokenizer:
    def __init__(self, file: Path) -> None:
        self.chat: Any = mistral.MistralTokenizer.from_file(file)
        self._text = self.chat.instruct_tokenizer.tokenizer
        self._vocabulary = read_mistral_vocabulary(self._text)
        self.version = int(self._text.version.value.removeprefix("v"))
        self.eos_token_id: int = self._text.eos_id

    @property
    def efforts(self) -> tuple[str, ...]:
        """The values of `reasoning_effort` that its prompts can state."""
        allowed = getattr(self._text.model_settings_builder, "reasoning_effort", None)
        return tuple(allowed.values) if allowed else ()

    def vocabulary(self, eos: frozenset[int]) -> Vocabulary:
        known = {token for token in eos if token < len(self._vocabulary)}
        return replace(self._vocabulary, special=self._vocabulary.special | known, eos=eos)

    def has_control(self, name: str) -> bool:
        return bool(self._text.is_special(name))

    def control_id(self, name: str) -> int:
        return int(self._text.get_special_token(name))

    def mark_images_with(self, token: int) -> None:
        """Chats get this one token for each image. mistral-common's own encoder needs OpenCV."""
        encoding = image.ImageEncoding([token], np.empty(0))
        self.chat.instruct_tokenizer.image_encoder = lambda _: encoding

    def encode(
        self, text: str, *, add_special_tokens: bool = True, verbose: bool = False
    ) -> list[int]:
        try:
            ids: list[int] = self._text.encode(text, bos=add_special_tokens, eos=False)
        except ValueError as error:  # Tekken's regex gives up on a very long run of whitespace.
            raise BadRequest(f"The prompt can't be tokenised: {error!s:.500}", "prompt") from None
        return ids

    def decode(self, ids: list[int], /, *, clean_up_tokenization_spaces: bool = False) -> str:
        # Asked to keep control tokens, mistral-common gives SentencePiece's pieces and not text.
        text = b"".join(self._vocabulary.tokens[token] for token in ids).decode(errors="replace")
        return text.removeprefix(" ") if self._vocabulary.drops_leading_space else text

    def convert_ids_to_tokens(self, ids: list[int], /) -> list[str]:
        pieces = self._text.vocab()
        return [pieces[token] for token in ids]
