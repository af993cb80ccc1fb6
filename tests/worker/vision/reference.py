"""Prompts with images, as our engine takes them and as transformers' whole model does."""

import inspect
from functools import cache
from hashlib import sha256
from io import BytesIO

import torch
from PIL import Image
from transformers import AutoConfig, AutoTokenizer

from endstop.contract.request import PromptImage
from endstop.images.processor import open_processor
from tests.worker.engines import greedy


@cache
def processor_of(folder):
    return open_processor(folder, AutoConfig.from_pretrained(folder), False, None)


class Prompt:
    """Its parts are texts and the files of images."""

    def __init__(self, folder, *parts):
        self._processor = processor = processor_of(folder)
        tokenizer, self.tokens, self.images = AutoTokenizer.from_pretrained(folder), [], []
        for part in parts:
            text = part if isinstance(part, str) else processor.spell(*_open(part).size)
            start = len(self.tokens)
            self.tokens += tokenizer.encode(text, add_special_tokens=False)
            if text is not part:
                ids = enumerate(self.tokens[start:], start)
                places = [at for at, token in ids if token == processor.token_id]
                digest = sha256(part).digest()
                self.images.append(PromptImage(part, digest, places[0], places[-1] + 1))

    def request(self, max_tokens=8, **fields):
        return greedy(self.tokens, max_tokens, images=tuple(self.images), **fields)

    def inputs(self, reference, reply=()):
        """The processor takes all the images at once here, and pads them as it does for anyone."""
        ids = torch.tensor([[*self.tokens, *reply]])
        is_image = (ids == self._processor.token_id).long()
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if self.images:
            images = [_open(each.data) for each in self.images]
            inputs |= self._processor._processor(images, return_tensors="pt")
            inputs |= {"token_type_ids": is_image, "mm_token_type_ids": is_image}
        taken = inspect.signature(reference.forward).parameters
        return {name: value for name, value in inputs.items() if name in taken}

    @torch.no_grad()
    def logprobs(self, reference, reply):
        """Return a row for each token of the reply."""
        logits = reference(**self.inputs(reference, reply), use_cache=False).logits[0]
        return logits[len(self.tokens) - 1 : -1].log_softmax(1)


def _open(data):
    return Image.open(BytesIO(data))
