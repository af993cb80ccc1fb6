"""Times transformers' `generate` on receipts. It has no grammar, so it gets only the prompt."""

from collections.abc import Sequence
from io import BytesIO
from time import perf_counter
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from loadtest.client import Run, TimedReply
from loadtest.images.receipts import FIRST


def generate(
    name: str, dtype: str, files: Sequence[bytes], budgets: Sequence[int], batch: int
) -> Run:
    """Each reply ends where the model ends it, or at its budget of tokens if that is sooner."""
    processor: Any = AutoProcessor.from_pretrained(name, padding_side="left")
    model: Any = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
    content = [{"type": "image"}, {"type": "text", "text": FIRST.text}]
    turn = [{"role": "user", "content": content}]
    prompt = processor.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    pad = processor.tokenizer.pad_token_id

    def answer(inputs: Any, most: list[int]) -> list[TimedReply]:
        ends = (length := inputs.input_ids.shape[1]) + torch.tensor(most)
        rows = model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=max(most),
            pad_token_id=pad,
            stopping_criteria=[lambda ids, *_, **__: ids.shape[1] >= ends],
        )
        return [
            TimedReply(
                processor.decode(row, skip_special_tokens=True),
                tokens=int((row != pad).sum()),
                prompt_tokens=int(mask.sum()),
                finish_reason="stop",
            )
            for row, mask in zip(rows[:, length:], inputs.attention_mask, strict=True)
        ]

    answer(processor.tokenizer(FIRST.text, return_tensors="pt"), [2])  # A warm-up.
    started, images = perf_counter(), [Image.open(BytesIO(data)) for data in files]
    # Images of one shape have as many tokens, so a batch of them needs no padding.
    order = sorted(range(len(files)), key=lambda at: images[at].height / images[at].width)
    replies: dict[int, TimedReply] = {}
    for group in (order[at : at + batch] for at in range(0, len(order), batch)):
        given = {"text": [prompt] * len(group), "images": [[images[at]] for at in group]}
        inputs = processor(**given, padding=True, return_tensors="pt")
        replies.update(zip(group, answer(inputs, [budgets[at] for at in group]), strict=True))
    return Run([reply for _, reply in sorted(replies.items())], perf_counter() - started)
