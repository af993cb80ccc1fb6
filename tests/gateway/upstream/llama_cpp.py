"""A real llama-server, on the weights of the model that the other tests use."""

import atexit
import contextlib
import json
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import gguf
from safetensors.torch import load_file

from tests.conftest import SMOL
from tests.processes import free_port
from tests.worker.engines import hub_model


def write_gguf(folder, path):
    config, tokenizer, settings = (
        json.loads((folder / f"{name}.json").read_bytes())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    head_size = config["hidden_size"] // config["num_attention_heads"]
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    control = {each["id"] for each in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    facts = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "head_count": config["num_attention_heads"],
        "head_count_kv": config["num_key_value_heads"],
        "layer_norm_rms_eps": config["rms_norm_eps"],
        "rope_freq_base": config["rope_theta"],
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": tokens,
        "token_types": [
            kinds.CONTROL if i in control else kinds.NORMAL for i in range(len(tokens))
        ],
        "token_merges": tokenizer["model"]["merges"],
        "bos_token_id": config["bos_token_id"],
        "eos_token_id": config["eos_token_id"],
        "add_bos_token": False,
        "chat_template": settings["chat_template"],
    }
    writer = gguf.GGUFWriter(path, "llama")
    for name, value in facts.items():
        getattr(writer, f"add_{name}")(value)
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, facts["block_count"])
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring dimensions, where transformers rotates two halves.
            weight = weight.unflatten(0, (-1, 2, head_size // 2)).swapaxes(1, 2).flatten(0, 2)
        # Float32, since a build with no vector instructions is slow to widen anything else.
        writer.add_tensor(f"{names[name.removesuffix('.weight')]}.weight", weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@cache
def smol_gguf():
    folder = tempfile.mkdtemp(prefix="gguf-")
    atexit.register(shutil.rmtree, folder)
    write_gguf(hub_model(SMOL), model := Path(folder) / "smol.gguf")
    return model


@contextlib.contextmanager
def llama_server(*flags):
    """Its address. It may still be loading."""
    model, port = smol_gguf(), free_port()
    command = ["llama-server", "-m", model, "--port", str(port), "-c", "2048", "-t", "1", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT) as run:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            run.kill()
