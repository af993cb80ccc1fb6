"""A text in pieces has the tokens that it has whole."""

from functools import partial
from pydoc_data.topics import topics
from random import Random

import pytest

from endstop.gateway.prepare import long_texts
from endstop.gateway.prepare.long_texts import ALL_TOKENS, Wanted, encode_wanted
from tests.tokenizers import sentencepiece_like
from tests.vocabularies import real_tokenizer

PARTS = [
    " ",
    "\n\n",
    "    ",
    "<|im_end|>",
    "</s>",
    "1234567",
    "東京に行く",
    "😀",
    "don't",
    "=" * 40,
]


@pytest.mark.parametrize("name", ["smol", "qwen", "sentencepiece"])
@pytest.mark.parametrize("seed", range(4))
def test_pieces_and_ends_give_the_whole_text_s_tokens(name, seed, monkeypatch):
    monkeypatch.setattr(long_texts, "PIECE_CHARACTERS", 600)
    tokenizer = sentencepiece_like() if name == "sentencepiece" else real_tokenizer(name)
    encode, random = partial(tokenizer.encode, add_special_tokens=False), Random(seed)
    words = topics["formatstrings"].split(" ")[:400] * (seed % 2) + PARTS * 20
    text = "".join(random.choices(words, k=4000))
    whole = encode(text)
    assert encode_wanted(encode, text, ALL_TOKENS) == whole
    first, last = (encode_wanted(encode, text, Wanted(300, side)) for side in (False, True))
    assert (first[:301], last[-301:]) == (whole[:301], whole[-301:])
    assert max(len(first), len(last)) < len(whole)
