"""Finds the usual tokens of a `choice`'s labels, which are the only ones that a reply may take."""

import asyncio
from dataclasses import dataclass, field

from endstop.contract.constraint import Constraint, Literals
from endstop.contract.request import MatchPrefix, Prompt, TokenPrompt
from endstop.gateway.prepare.encoder import Encoder
from endstop.grammar_cache.store.memory import MemoryTier

MOST_CHARACTERS = 100_000
"""Labels that are longer than this in all aren't tokenised, and so may take any tokens."""
_CACHE_BYTES = 2**26
_ENTRY_BYTES, _BYTES_FOR_A_CHARACTER = 2**15, 128

Tokenisations = tuple[TokenPrompt, ...]


@dataclass(eq=False)
class LabelTokeniser:
    _encoder: Encoder[Prompt]
    _cache: MemoryTier[asyncio.Task[Tokenisations]] = field(
        default_factory=lambda: MemoryTier(_CACHE_BYTES, lambda _: 0)
    )

    async def tokenise(self, constraint: Constraint, prefix: MatchPrefix | None) -> Tokenisations:
        """Return a request's `label_tokens`. After a `prefix`, they are the rest of each label."""
        shape = constraint.shape
        if not isinstance(shape, Literals):
            return ()
        if (characters := sum(map(len, shape.options))) > MOST_CHARACTERS:
            return ()
        begun = prefix.text if prefix else ""
        # The constraint holds its tenant, so a cache hit reveals nothing about another's labels.
        if not (task := self._cache.get((constraint, begun))):
            task = asyncio.create_task(self._tokenise(shape, begun))
            size = _ENTRY_BYTES + _BYTES_FOR_A_CHARACTER * (characters + len(shape.options))
            self._cache.put((constraint, begun), task, size)
        return await asyncio.shield(task)

    async def _tokenise(self, shape: Literals, begun: str) -> Tokenisations:
        labels = dict.fromkeys(shape.options)
        texts = [label.removeprefix(begun) for label in labels if label.startswith(begun)]
        if self._encoder.vocabulary.drops_leading_space and not begun:
            # Such a model starts with a space or without, depending on how its prompt ends.
            spaced = [f" {text}" for text in texts if text]
            texts = spaced + [text for text in texts if not text.startswith(" ")]
        found = await usual_tokens(self._encoder, texts)
        # A tokenizer that normalises a label has no usual tokens for it. No label may be forbidden.
        return tuple(found.values()) if len(found) == len(texts) else ()


async def usual_tokens(encoder: Encoder[Prompt], texts: list[str]) -> dict[str, TokenPrompt]:
    """Each text's tokens in the middle of a reply, unless they don't decode to exactly the text."""
    # A tokenizer may put a space before a text, but it puts none after a line break.
    found = await _exact(encoder, texts, "")
    if missing := [text for text in texts if text not in found]:
        found |= await _exact(encoder, missing, "\n")
    return found


async def _exact(encoder: Encoder[Prompt], texts: list[str], lead: str) -> dict[str, TokenPrompt]:
    """Tokenise each text as it is after `lead`. Keep those whose tokens decode to the text."""
    encoded = await encoder.encode_options([lead + text for text in ("", *texts)])
    pieces, found = encoder.vocabulary.tokens, {}
    for text, ids in zip(texts, encoded[1:], strict=False):
        tokens = ids[len(encoded[0]) :]
        if b"".join([pieces[token] for token in tokens]) == text.encode():
            found[text] = tokens
    return found
