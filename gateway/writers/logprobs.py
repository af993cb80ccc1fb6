"""Logprobs in OpenAI's two shapes, for chats and for completions."""

import codecs
from collections.abc import Mapping, Sequence
from typing import Any, cast

from endstop.contract.events import Logprob
from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.protocol.reply_bodies import Alternative, ChatLogprobs, TextLogprobs

_Decoder = codecs.getincrementaldecoder("utf-8")


def chat_logprobs(logprobs: Sequence[Logprob], vocabulary: Vocabulary) -> ChatLogprobs:
    spelled: dict[int | bytes, tuple[str, list[int]]] = {}

    def entry(token: int | bytes, value: float) -> Alternative:
        if token not in spelled:
            data = _bytes(token, vocabulary)
            spelled[token] = data.decode(errors="backslashreplace"), list(data)
        return {"token": spelled[token][0], "logprob": value, "bytes": spelled[token][1]}

    return {
        "content": [
            {**entry(each.token, each.value), "top_logprobs": [entry(*pair) for pair in each.top]}
            for each in logprobs
        ],
        "refusal": None,
    }


class TextLogprobsWriter:
    """One choice's logprobs in the shape of /v1/completions. Offsets continue across chunks.

    As at OpenAI, offsets count characters from the start of the prompt, echoed or not.
    """

    def __init__(self, vocabulary: Vocabulary, offset: int, skip_special_tokens: bool) -> None:
        self._vocabulary = vocabulary
        self.offset = offset
        self._hidden = vocabulary.special if skip_special_tokens else frozenset()
        self._decoder = _Decoder("replace")

    def write(self, logprobs: Sequence[Logprob]) -> TextLogprobs:
        return {
            "tokens": [self._name(each.token) for each in logprobs],
            "token_logprobs": [each.value for each in logprobs],
            "top_logprobs": [self._top(each) for each in logprobs],
            "text_offset": [self._advance(each.token) for each in logprobs],
        }

    def _advance(self, token: int | bytes) -> int:
        start = self.offset
        if token not in self._hidden:
            self.offset += len(self._decoder.decode(_bytes(token, self._vocabulary)))
        return start

    def _top(self, logprob: Logprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, value in (*logprob.top, (logprob.token, logprob.value)):
            top.setdefault(self._name(token), value)
        return top

    def _name(self, token: int | bytes) -> str:
        data = _bytes(token, self._vocabulary)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def prompt_logprobs(
    vocabulary: Vocabulary, text: str, first: int, rest: Sequence[Logprob]
) -> TextLogprobs:
    """An echoed prompt's logprobs. The first token has none, since nothing predicts it."""
    writer = TextLogprobsWriter(vocabulary, 0, skip_special_tokens=False)
    written = writer.write([Logprob(first, 0.0), *rest])
    written["token_logprobs"][0] = written["top_logprobs"][0] = None
    # The tokenizer may have put a BOS or a space before the caller's text.
    added = max(0, writer.offset - len(text))
    written["text_offset"] = [max(0, offset - added) for offset in written["text_offset"]]
    return written


def joined(first: Mapping[str, Any], second: Mapping[str, Any]) -> TextLogprobs:
    return cast(TextLogprobs, {column: first[column] + second[column] for column in first})


def _bytes(token: int | bytes, vocabulary: Vocabulary) -> bytes:
    """A model may give some probability to padding beyond the tokenizer's ids."""
    if isinstance(token, bytes):
        return token
    return vocabulary.tokens[token] if token < len(vocabulary) else b""
