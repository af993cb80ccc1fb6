"""A GGUF file's vocabulary as a tokenizer of transformers, which gives llama.cpp's token ids.

A file names its pre-tokenizer but doesn't describe it. Transformers' own converter takes GPT-2's
for a name that it lacks, such as SmolLM's, and doesn't read `add_space_prefix`.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from endstop.checkpoint.gguf.generation import end_tokens, typed_tokens
from endstop.contract.errors import StartupError
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar_cache.decode.token_bytes import read_vocabulary
from endstop.worker.weights.gguf.header import GgufHeader

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"

_ENDINGS = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
# To llama.cpp, a letter outside ASCII has both cases.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_word(digits: str, letters: str = r"\p{L}") -> str:
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}|{symbols}|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each regex splits the pieces of the one before."""
    ignore_merges: bool = False
    """A piece that is in the vocabulary is one token, even if no merges lead to it."""
    adds_bos: bool = False
    """The default for `add_bos_token`."""


_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "gpt-2 phi-2 olmo mpt": _PreTokenizer((_GPT2,)),
        "smollm starcoder refact": _PreTokenizer((_DIGIT, _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3": _PreTokenizer((_by_word(_THREE_DIGITS),), True, True),
        "dbrx smaug-bpe": _PreTokenizer((_by_word(_THREE_DIGITS),)),
        "qwen2 deepseek-r1-qwen": _PreTokenizer((_by_word(_DIGIT),)),
        "qwen35": _PreTokenizer((_by_word(_DIGIT, r"\p{L}\p{M}"),)),
        "tekken pixtral": _PreTokenizer((_by_case(_DIGIT),), True, True),
        "gpt-4o": _PreTokenizer((_by_case(_THREE_DIGITS, f"{_ENDINGS}?"),)),
    }.items()
    for name in names.split()
}
"""The keys are values of `tokenizer.ggml.pre`."""


def gguf_tokenizer(header: GgufHeader) -> Any:
    metadata, (tokens, types) = header.metadata, typed_tokens(header.metadata)
    kind, pre = metadata.get(f"{_KEY}model"), metadata.get(f"{_KEY}pre", "default")
    if kind == "llama" and tokens:
        backend, adds_bos = _sentencepiece(metadata, tokens, types), True
    elif kind == "gpt2" and pre in PRE_TOKENIZERS:
        chosen = PRE_TOKENIZERS[pre]
        backend, adds_bos = _byte_level(metadata, tokens, chosen), chosen.adds_bos
    else:
        what = f"pre-tokenizer {pre!r}" if kind == "gpt2" else f"tokenizer {kind!r}"
        raise StartupError(
            f"{header.name} has the {what}, which Endstop lacks. "
            "Name the original model with --tokenizer."
        )
    backend.add_tokens(_added_tokens(metadata, tokens, types))

    defaults = {"unknown": 0, "bos": 1, "eos": 2} if kind == "llama" else {}
    roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    ids = {
        role: token
        for role, key in roles.items()
        if (token := metadata.get(f"{_KEY}{key}_token_id", defaults.get(key, -1))) >= 0
        if token < len(tokens)
    }
    before = ["bos"] if metadata.get(f"{_KEY}add_bos_token", adds_bos) else []
    after = ["eos"] if metadata.get(f"{_KEY}add_eos_token") else []
    marks = [
        {"id": role, "ids": [ids[role]], "tokens": [tokens[ids[role]]]} for role in before + after
    ]
    backend.post_processor = TemplateProcessing([*before, "$A", *after], special_tokens=marks)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_chat_template(metadata),
        **{f"{role}_token": tokens[token] for role, token in ids.items()},
    )


def gguf_vocabulary(header: GgufHeader, tokenizer: Any, eos: frozenset[int]) -> Vocabulary:
    """The tokens that only pad the embedding, such as `[PAD151665]`, get no bytes."""
    vocabulary = read_vocabulary(tokenizer, eos)
    kinds = zip(vocabulary.tokens, typed_tokens(header.metadata)[1], strict=True)
    tokens = tuple(b"" if kind == TokenType.UNUSED else data for data, kind in kinds)
    return replace(vocabulary, tokens=tokens)


def _byte_level(metadata: Mapping[str, Any], tokens: list[str], pre: _PreTokenizer) -> Any:
    merges = [tuple(merge.split(" ", 1)) for merge in metadata[f"{_KEY}merges"].decode()]
    ids = {text: token for token, text in enumerate(tokens)}
    backend = Tokenizer(BPE(ids, merges, ignore_merges=pre.ignore_merges))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(metadata: Mapping[str, Any], tokens: list[str], types: list[int]) -> Any:
    """SentencePiece joins the pair that makes the best-scored piece, so each cut is a merge."""
    ids = {text: token for token, text in enumerate(tokens)}
    scores = metadata[f"{_KEY}scores"].tolist()
    normal = (score for score, kind in zip(scores, types, strict=True) if kind == TokenType.NORMAL)
    if len(set(normal)) == 1:  # A tokenizer.json had no scores, and its ids are in merge order.
        scores = [-token for token in range(len(tokens))]
    # Runs of spaces have equal scores, and grow from the left.
    ranked = sorted(
        (-score, -cut, cut - len(text), text[:cut], text[cut:])
        for text, score in zip(tokens, scores, strict=True)
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    )
    unknown = tokens[metadata.get(f"{_KEY}unknown_token_id", 0)]
    merges = [merge[3:] for merge in ranked]
    backend = Tokenizer(BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    # The normalizer sees each text between two added tokens, so each gets the prefix.
    encoding: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get(f"{_KEY}add_space_prefix", True):
        encoding.append(normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)
    return backend


def _added_tokens(metadata: Mapping[str, Any], tokens: list[str], types: list[int]) -> list[Any]:
    """Returns the tokens that are found in a text before the rest is split."""
    # Phi-3's tokens take the whitespace after them, which only the model's name shows.
    name = str(metadata.get("general.name")).lower()
    strips, ends = "phi-3" in name or "phi3" in name, end_tokens(metadata, tokens, types)
    added = []
    for token, (text, kind) in enumerate(zip(tokens, types, strict=True)):
        special = kind in (TokenType.CONTROL, TokenType.UNKNOWN) or token in ends
        if special or kind == TokenType.USER_DEFINED:
            rstrip = strips and text not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(text, special=special, normalized=False, rstrip=rstrip))
    return added


def _chat_template(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    prefix, default = f"{_TEMPLATE}.", metadata.get(_TEMPLATE)
    named = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
    return named | {"default": default} if named and default else default
