"""Real vocabularies as GGUF metadata, and the ids that llama.cpp gives an awkward text in each.

To record the ids again, put llama-cpp-python on the path. They are from its version 0.3.38.

    python -m tests.endstop.checkpoint.gguf.vocabularies
"""

import json
import tempfile
from functools import cache
from importlib.resources import files
from pathlib import Path

from gguf import TokenType
from huggingface_hub import hf_hub_download
from sentencepiece import SentencePieceProcessor

from endstop.checkpoint.gguf.tokenizer import PRE_TOKENIZERS
from tests.vocabularies import GRANITE
from tests.worker.weights.gguf.files import write_file

RECORDED = Path(__file__).with_name("llama_cpp_ids.json")
TEXT = (
    "  It's 3.14159, and THEY'LL pay 1000000 for   the\t\tfile/\n/path;\n\n\n  \r\n"
    f"getElementById HTMLParser ÉTÉ déjà e\u0301te\u0301 это 日本語 🦙\u00a0½ x{' ' * 37}y"
    "<s>a </s>  b <|end|>\n c<|endoftext|><think> unmergeable <thin k>  "
)
_ADDED = dict.fromkeys(("<s>", "</s>", "<|end|>", "<|endoftext|>"), TokenType.CONTROL)
_ADDED |= {"<think>": TokenType.USER_DEFINED}


@cache
def byte_level():
    """The commonest tokens of cl100k, which has numbers of three digits."""
    model = json.loads(Path(hf_hub_download(GRANITE, "tokenizer.json")).read_bytes())["model"]
    common = {text for text, token in model["vocab"].items() if token < 12_000}
    merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    normal = [*sorted(common, key=model["vocab"].get), "Ġunmergeable"]
    return {
        "model": "gpt2",
        "tokens": [*normal, *_ADDED],
        "token_type": [*[TokenType.NORMAL] * len(normal), *_ADDED.values()],
        "merges": [f"{a} {b}" for a, b in merges if {a, b, a + b} <= common],
        "bos_token_id": len(normal),
        "eos_token_id": len(normal) + 1,
    }


@cache
def sentencepiece(spaces=0):
    """Mistral 7B's. Gemma's has runs of spaces as tokens of the user's, as `spaces` adds."""
    model = SentencePieceProcessor(str(files("mistral_common") / "data/tokenizer.model.v1"))
    kinds = {model.id_to_piece(token): TokenType.NORMAL for token in range(len(model))}
    kinds |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    kinds |= {"<unk>": TokenType.UNKNOWN} | _ADDED
    kinds |= {" " * length: TokenType.USER_DEFINED for length in range(2, spaces + 1)}
    scores = [model.get_score(token) for token in range(len(model))]
    return {
        "model": "llama",
        "tokens": [*kinds],
        "token_type": [*kinds.values()],
        "scores": scores + [-1000.0] * (len(kinds) - len(scores)),
    }


CASES = {
    **{name: lambda name=name: byte_level() | {"pre": name} for name in PRE_TOKENIZERS},
    "bos-off": lambda: byte_level() | {"pre": "llama-bpe", "add_bos_token": False},
    "eos-on": lambda: byte_level() | {"pre": "qwen2", "add_bos_token": True, "add_eos_token": True},
    "mistral": sentencepiece,
    "gemma": lambda: sentencepiece(spaces=31) | {"add_space_prefix": False},
    "phi-3": sentencepiece,
}


def write_vocabulary(folder, name):
    keys = {f"tokenizer.ggml.{key}": value for key, value in CASES[name]().items()}
    keys["tokenizer.ggml.token_type"] = [*map(int, keys["tokenizer.ggml.token_type"])]
    general = {"general.architecture": "llama", "general.name": name}
    return write_file(Path(folder, f"{name}.gguf"), general | keys)


def record():
    from llama_cpp import llama_model_default_params
    from llama_cpp._internals import LlamaModel

    lines, params = [], llama_model_default_params()
    params.vocab_only = True
    with tempfile.TemporaryDirectory() as folder:
        for name in CASES:
            path = str(write_vocabulary(folder, name))
            model = LlamaModel(path_model=path, params=params, verbose=False)
            ids = model.tokenize(TEXT.encode(), add_bos=True, special=True)
            lines.append(f'"{name}": {json.dumps(ids, separators=",:")}')
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
