"""Real chat templates, and real vocabularies that have been given every family's markers."""

import re
from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests.conftest import ROOT, SHARED, SMOL

GRANITE = "ibm-granite/granite-4.0-350m"
DATA = ROOT / ".venv/data"
_RANKS = {
    "qwen": ("qwen_agent/utils/qwen.tiktoken", r"\p{N}"),
    "llama": ("llama_models/llama3/tokenizer.model", r"\p{N}{1,3}"),
}
_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BAR = "\uff5c"
ENDS = f"""<|im_end|> <|eot_id|> <|return|> <|call|> <turn|> <|tool_response> <|observation|> </s>
    <|end_of_text|> <{_BAR}end▁of▁sentence{_BAR}> <end_of_turn>""".split()
_SPECIAL = """<|im_start|> <|start_header_id|> <|end_header_id|> <|python_tag|> <|start|> <|end|>
    <|channel|> <|message|> <|constrain|> <|turn> <|channel> <channel|> <|tool_call> <tool_call|>
    <|"|> <tool_response|> <|tool> <tool|> <|think|> <|system|> <|user|> <|assistant|> <|tool|>
    <|/tool|> <|tool_call|> <|/tool_call|> [TOOL_CALLS] [ARGS] [THINK] [/THINK]""".split()  # noqa: SIM905
_ORDINARY = [
    *(
        f"<{slash}{name}>"
        for name in ("tool_call", "think", "arg_key", "arg_value")
        for slash in ("", "/")
    ),
    *(f"<{_BAR}tool▁{name}{_BAR}>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end")),
]


@cache
def real_tokenizer(name):
    if name == "smol":
        tokenizer = AutoTokenizer.from_pretrained(SMOL)
    elif name == "olmo":
        # Granite's vocabulary is cl100k's, as OLMo 3's is, but OLMo 3 spells its think tags out.
        text = Path(hf_hub_download(GRANITE, "tokenizer.json")).read_text()
        spelled = Tokenizer.from_str(re.sub('"<(/?)think>"', r'"<\1unused>"', text))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=spelled)
    else:
        file, digits = _RANKS[name]
        if not (DATA / file).exists():
            pytest.skip("needs `make test-setup`")
        converter = TikTokenConverter(str(DATA / file), _PIECES.replace("DIGITS", digits))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=converter.converted())
    tokenizer.add_tokens(ENDS + _SPECIAL, special_tokens=True)
    tokenizer.add_tokens([each for each in _ORDINARY if name != "olmo" or "think" not in each])
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    return tokenizer


def real_template(name):
    for folder in (SHARED / "templates", DATA / "trl/chat_templates"):
        if (path := folder / f"{name}.jinja").exists():
            return path.read_text()
    return pytest.skip(f"needs the template {name}, from `make test-setup`")


def before_end(text):
    return re.split("|".join(map(re.escape, ENDS)), text)[0]
