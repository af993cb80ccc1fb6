"""Spells an enum's members in tokens, so that each one's score is that of the whole value.

Tokens don't respect a value's edges. One token may hold the colon and the opening quote, and
another a member's last character, the closing quote and a comma. So a member is tokenised together
with its *lead*, the text from a token's start to the value. It ends with any token that closes it.
"""

import asyncio
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from endstop.contract.request import Prompt, Query, TokenPrompt, shared_length
from endstop.gateway.prepare.encoder import Encoder
from endstop.gateway.prepare.label_tokens import usual_tokens
from endstop.grammar_cache.schema.enums import Members
from endstop.grammar_cache.store.memory import MemoryTier

_AFTER_A_VALUE = re.compile(rb'[ \t\r\n]*(?:[,}\]][ \t\r\n,"{}\[\]]*)?')
_FOLLOWERS = ("", ",", "}", "]")
_CACHE_BYTES = 2**26
_ENTRY_BYTES, _BYTES_FOR_A_CHARACTER = 2**15, 128

_Ending = bytes
"""What a string's last token starts with, up to the closing quote. It is empty for other values."""


@dataclass(frozen=True)
class SpelledMembers:
    queries: tuple[Query, ...]
    """The queries have one suffix, which is the tokens that every spelling starts with."""
    keys: tuple[str, ...]
    """The member that each of the queries' options spells, in turn. One may have several."""


@dataclass(eq=False)
class MemberTokeniser:
    _encoder: Encoder[Prompt]
    _cache: MemoryTier[asyncio.Task[SpelledMembers | None]] = field(
        default_factory=lambda: MemoryTier(_CACHE_BYTES, lambda _: 0)
    )

    async def spell(self, lead: str, members: Members, tenant: str) -> SpelledMembers | None:
        """Returns None if the tokenizer normalises some member, which then has no usual tokens."""
        # With the tenant in the key, a cache hit reveals nothing about another's schemas.
        if not (task := self._cache.get(key := (tenant, lead, *members.items()))):
            task = asyncio.create_task(self._spell(lead, members))
            characters = sum(len(lead) + len(texts[0]) for texts in members.values())
            self._cache.put(key, task, _ENTRY_BYTES + _BYTES_FOR_A_CHARACTER * characters)
        return await asyncio.shield(task)

    async def _spell(self, lead: str, members: Members) -> SpelledMembers | None:
        wanted = [
            (key, lead + text, lead + variant)
            for key, texts in members.items()
            for text in texts
            for variant in _variants(text)
        ]
        found = await usual_tokens(self._encoder, [variant for _, _, variant in wanted])
        if any(variant not in found for _, _, variant in wanted):
            return None
        spellings = defaultdict[_Ending, dict[TokenPrompt, str]](dict)
        for key, text, variant in wanted:
            tokens, ending = self._split(found[variant], text.encode())
            spellings[ending][tokens] = key
        every = [tokens for each in spellings.values() for tokens in each]
        shared = every[0][: shared_length(every)]
        ends = await asyncio.to_thread(lambda: self._end_tokens)
        queries = (
            Query(shared, tuple(tokens[len(shared) :] for tokens in each), ends[ending])
            for ending, each in spellings.items()
        )
        keys = (key for each in spellings.values() for key in each.values())
        return SpelledMembers(tuple(queries), tuple(keys))

    def _split(self, tokens: TokenPrompt, text: bytes) -> tuple[TokenPrompt, _Ending]:
        """The tokens before the one that holds the text's closing quote, and the text's rest."""
        if not text.endswith(b'"'):
            return tokens, b""
        pieces = self._encoder.vocabulary.tokens
        size = sum(len(pieces[token]) for token in tokens)
        while size >= len(text):
            tokens, size = tokens[:-1], size - len(pieces[tokens[-1]])
        return tokens, text[size:]

    @cached_property
    def _end_tokens(self) -> dict[_Ending, TokenPrompt]:
        """The tokens that have each ending, and then only what may follow a value in JSON."""
        vocabulary = self._encoder.vocabulary
        found = defaultdict[_Ending, list[int]](list, {b"": sorted(vocabulary.eos)})
        for token, piece in enumerate(vocabulary.tokens):
            if piece and token not in vocabulary.special and token not in vocabulary.eos:
                for at in (0, *(quote.end() for quote in re.finditer(b'"', piece))):
                    if _AFTER_A_VALUE.fullmatch(piece, at):
                        found[piece[:at]].append(token)
        return {ending: tuple(tokens) for ending, tokens in found.items()}


def _variants(text: str) -> list[str]:
    """The texts to tokenise. A string's last characters may share a token with what follows."""
    if not text.endswith('"'):
        return [text]
    return [text[:-1], *(text + each for each in _FOLLOWERS)]
