"""A chat tokenizer from a list of tokens, for a model with random weights."""

from base64 import b64encode
from collections.abc import Iterable
from pathlib import Path

from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import TikTokenConverter

_END = "<|im_end|>"
_TEMPLATE = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tiktoken(tokens: Iterable[bytes], path: Path) -> None:
    path.write_bytes(b"".join(b"%s %d\n" % (b64encode(t), i) for i, t in enumerate(tokens)))


def save_tokenizer(tiktoken_file: Path, folder: Path) -> None:
    """The saved tokenizer has two special tokens more than the file."""
    converter = TikTokenConverter(str(tiktoken_file), extra_special_tokens=["<|im_start|>", _END])
    tokenizer = TokenizersBackend(
        tokenizer_object=converter.converted(), eos_token=_END, chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
