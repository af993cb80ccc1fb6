"""From text to token ids and back, without stalling the event loop."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, TypeVar

from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.prepare.long_texts import ALL_TOKENS, PIECE_CHARACTERS, Wanted, encode_wanted
from endstop.gateway.protocol.offloading import LARGE_BYTES, offload
from endstop.gateway.protocol.reply_bodies import Tokenized

T = TypeVar("T")

_WEIGHT = 16
"""Tokenising a character costs about as much as parsing this many bytes."""
_LONGEST_DECODE = 65_536


class Tokenizer(Protocol):
    """The methods of a transformers tokenizer that we use. `MistralTokenizer` has them too."""

    def encode(
        self, text: str, *, add_special_tokens: bool = ..., verbose: bool = ...
    ) -> list[int]: ...

    def decode(self, ids: list[int], /, *, clean_up_tokenization_spaces: bool = ...) -> str: ...

    def convert_ids_to_tokens(self, ids: list[int], /) -> list[str]: ...


class AsyncTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.blocking = tokenizer
        """Once the server has started, call this tokenizer only through `run`."""

    async def encode(
        self, text: str, add_special_tokens: bool, wanted: Wanted = ALL_TOKENS
    ) -> list[int]:
        """Encode a raw prompt. A special token's text becomes that token, except for Mistral's."""
        encode = partial(self.blocking.encode, add_special_tokens=add_special_tokens, verbose=False)
        if len(text) <= PIECE_CHARACTERS:
            return await self.run(len(text), lambda: encode(text))

        def in_pieces() -> list[int]:
            bare = partial(encode, add_special_tokens=False)
            ids, framed, inner = encode_wanted(bare, text, wanted), encode("a"), bare("a")
            start = framed.index(inner[0])
            return framed[:start] + ids + framed[start + len(inner) :]

        return await self.run(len(text), in_pieces)

    async def decode(self, ids: Sequence[int], vocabulary: Vocabulary) -> str:
        def work() -> str:
            if len(ids) <= _LONGEST_DECODE:
                return self.blocking.decode(list(ids), clean_up_tokenization_spaces=False)
            # The tokenizer would hold the GIL throughout.
            parts = (ids[at : at + _LONGEST_DECODE] for at in range(0, len(ids), _LONGEST_DECODE))
            data = b"".join([b"".join([vocabulary.tokens[t] for t in part]) for part in parts])
            return data.decode(errors="replace").removeprefix(" " * vocabulary.drops_leading_space)

        return await self.run(len(ids), work)

    async def tokenized(self, ids: list[int], context: int, with_names: bool) -> Tokenized:
        """The reply of /tokenize, for a model whose context holds `context` tokens."""

        def work() -> list[str]:
            distinct = list(set(ids))
            names = dict(zip(distinct, self.blocking.convert_ids_to_tokens(distinct), strict=True))
            return [names[token] for token in ids]

        names = await self.run(len(ids), work) if with_names else None
        return {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": names}

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """Do `work` on an input of `size` characters or tokens, in a thread unless it is small."""
        return await offload(work, max(size, min(size * _WEIGHT, LARGE_BYTES)))
