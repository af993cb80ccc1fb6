"""Make fixtures/: tiny GGUF files by llama.cpp's converter and quantiser, and their logprobs.

    python -m tests.worker.weights.gguf.make_fixtures LLAMA_CPP_SOURCE LLAMA_QUANTIZE [NAME...]

The llama.cpp was the one in llama-cpp-python 0.3.38. The logprobs are transformers', from each
model's original config and the weights that `gguf.dequantize` gives. No code of Endstop's runs.
"""

import io
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

FIXTURES = Path(__file__).with_name("fixtures")
VOCABULARY = 352
TOKENS = random.Random(0).choices(range(VOCABULARY), k=48)
TEXT = """A lighthouse keeper wrote in her log every night for thirty years. The last entry, found
after the storm had passed over the island, said only that the lamp was lit and all was well."""
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}"
    "{% endfor %}[assistant]"
)
NARROW = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
# The K types have blocks of 256.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
YARN = SCALED | {"rope_type": "yarn"}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
LONGROPE |= {"short_factor": [1.5, 2.0], "long_factor": [4.0, 5.0]}
MINISTRAL = YARN | {"original_max_position_embeddings": 16, "factor": 16.0}
MINISTRAL |= {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 20}
GRANITE = {"attention_multiplier": 0.2, "logits_scaling": 2.0, "tie_word_embeddings": True}
GRANITE |= {"embedding_multiplier": 3.0, "residual_multiplier": 0.5}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def by_layer_type(full, local_base):
    local = {"rope_type": "default", "rope_theta": local_base}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": local}}


LINEAR = by_layer_type({"rope_type": "linear", "rope_theta": 1e3, "factor": 8.0}, 1e4)
MODELS = {
    "llama-Q4_K_M": ("llama", WIDE | {"rope_parameters": LLAMA3}),
    "biased-F16": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral-Q4_0": ("mistral", {"head_dim": 16, "sliding_window": None}),
    "mixtral-Q8_0": ("mixtral", {"num_local_experts": 3, "intermediate_size": 32}),
    "ministral3-Q8_0": ("ministral3", {"head_dim": 16, "rope_parameters": MINISTRAL}),
    "smollm3-Q5_0": ("smollm3", {"num_hidden_layers": 4}),
    "qwen2-BF16": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3-F32": ("qwen3", {"head_dim": 16, "num_hidden_layers": 1, "rope_parameters": YARN}),
    "qwen3moe-Q4_K_M": ("qwen3_moe", WIDE | EXPERTS | {"head_dim": 16, "norm_topk_prob": True}),
    "gemma-Q8_0": ("gemma", {"head_dim": 16}),
    "gemma2-Q8_0": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0}),
    "gemma3-Q4_0": ("gemma3_text", GEMMA | LINEAR | {"num_hidden_layers": 6}),
    "granite-Q5_K_M": ("granite", WIDE | GRANITE),
    "olmo2-Q8_0": ("olmo2", {}),
    "olmo3-Q4_0": (
        "olmo3",
        by_layer_type(YARN, 500.0) | {"num_hidden_layers": 4, "sliding_window": 20},
    ),
    "phi3-Q8_0": (
        "phi3",
        {"sliding_window": 20, "original_max_position_embeddings": 128}
        | {"rope_parameters": LONGROPE},
    ),
}
SPLIT = "qwen3-F32"


def fixture(name):
    return FIXTURES / (f"{name}-00001-of-00002.gguf" if name == SPLIT else f"{name}.gguf")


def sentencepiece_model():
    from sentencepiece import SentencePieceTrainer

    SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=VOCABULARY - 8,  # The converter pads it.
        byte_fallback=True,
        minloglevel=2,
    )
    return model.getvalue()


def save_model(folder, model_type, fields):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(NARROW | fields)))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for tensor in model.parameters():
        tensor += torch.randn_like(tensor) * (0.2 if tensor.ndim == 1 else config.hidden_size**-0.5)
    model.save_pretrained(folder)
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    settings = {"chat_template": TEMPLATE, "tokenizer_class": "LlamaTokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20}')
    return model


def convert(folder, name, architecture, quantiser):
    import gguf
    from conversion import get_model_class

    kind = name.partition("-")[2]
    floats = {"F16": "MOSTLY_F16", "BF16": "MOSTLY_BF16", "F32": "ALL_F32"}
    file_type = gguf.LlamaFileType[floats.get(kind, "ALL_F32")]
    out = FIXTURES / f"{name}.gguf" if kind in floats else folder / "whole.gguf"
    converter = get_model_class(architecture)(
        folder, file_type, out, eager=True, model_name=name, split_max_tensors=8 * (name == SPLIT)
    )
    # It takes a byte-level vocabulary only if it knows its hash, so every family gets this one.
    converter._set_vocab_gpt2 = converter._set_vocab_sentencepiece
    converter.write()
    if kind not in floats:
        subprocess.run([quantiser, out, fixture(name), kind, "1"], check=True, capture_output=True)


def use_stored_rows(model, name):
    """Replace each row by the nearest in the file, which needs none of the converter's names."""
    import gguf

    readers = map(gguf.GGUFReader, sorted(FIXTURES.glob(f"{name}*.gguf")))
    stored = [gguf.dequantize(it.data, it.tensor_type) for each in readers for it in each.tensors]
    for weight in (each for each in model.parameters() if each.ndim > 1):
        rows = weight.view(-1, width := weight.shape[-1])
        alike = [each for each in stored if each.ndim > 1 and each.shape[-1] == width]
        choices = torch.cat([torch.tensor(each).view(-1, width) for each in alike])
        distances, nearest = torch.cdist(rows, choices).min(1)
        assert (distances < 0.25 * rows.norm(dim=1)).all()
        rows.copy_(choices[nearest])


@torch.no_grad()
def main(source, quantiser, *names):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    path = FIXTURES / "logprobs.json"
    logprobs = json.loads(path.read_text()) if names else {}
    for name in names or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            model = save_model(Path(folder), *MODELS[name])
            convert(Path(folder), name, type(model).__name__, quantiser)
        use_stored_rows(model, name)
        table = model(torch.tensor([TOKENS])).logits[0].log_softmax(1)
        chosen = table[range(len(TOKENS) - 1), TOKENS[1:]]
        logprobs[name] = [round(each, 5) for each in chosen.tolist()]
        path.write_text(json.dumps(logprobs) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
