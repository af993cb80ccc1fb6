"""Small real tokenizers, built offline."""

import copy
import json
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

SPECIAL = ["<unk>", "<s>", "</s>"]
TEXTS = [
    "The quick brown fox jumps over the lazy dog, and then it says yes or no.",
    "Hello world! This is a small text about the weather, the tides and a café.",
    "yes no maybe true false null 0 1 2 3 4 5 6 7 8 9",
    '{"name": "Ada", "age": 36, "tags": ["red", "green"], "ok": true, "note": null}',
    '{\n  "city": "Paris",\n  "items": [\n    {"id": 1, "price": -2.5}\n  ]\n}',
]


@cache
def sentencepiece_like():
    """Built like Llama 2's and Mistral's: "▁", byte fallback, BOS, and a dropped leading space."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=220, show_progress=False))
    learned = json.loads(trained.to_str())["model"]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]

    tokenizer = Tokenizer(
        models.BPE(
            {piece: token for token, piece in enumerate(pieces)},
            [tuple(merge) for merge in learned["merges"]],
            unk_token="<unk>",
            byte_fallback=True,
        )
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(left=1, content=" "),
        ]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )


@cache
def with_markers():
    """With the markers of calls and reasoning, special or not as their own families have them."""
    tokenizer = copy.deepcopy(sentencepiece_like())
    special = ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "[THINK]", "[/THINK]"]
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    return tokenizer
