"""All that the program does before it has a model, as seen from a shell."""

import json
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.endstop.checkpoint.local_hub import local_hub
from tests.servers import environment

SHARDS = {"a": "model-1.safetensors", "b": "model-2.safetensors"}
AWQ = {"model_type": "llama", "quantization_config": {"quant_method": "awq", "version": "gemv"}}
NEEDED = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b"tokenizer",
    "model.safetensors.index.json": json.dumps({"weight_map": SHARDS}).encode(),
    "model-1.safetensors": b"1",
    "model-2.safetensors": b"2",
}
SPARE = ["consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx", "modeling.py"]
MODELS = {
    "acme/sharded": NEEDED | {name: name.encode() for name in SPARE},
    "acme/gated": NEEDED,
    "acme/awq": NEEDED | {"config.json": json.dumps(AWQ).encode()},
    "acme/lora": {"adapter_config.json": b'{"r": 8}', "adapter_model.safetensors": b"1"},
    "acme/empty": {"tokenizer.json": b"{}"},
}


@pytest.fixture
def hub(tmp_path):
    with local_hub(MODELS, tmp_path) as server:
        yield server


def python(*arguments, env=None):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, env=environment(env), capture_output=True, text=True, timeout=120
    )


def refusal(*arguments, env=None):
    """The one line with which `endstop serve` gives up."""
    result = python("-m", "endstop", "serve", "--port", "0", *arguments, env=env)
    lines = [line for line in result.stderr.splitlines() if not line.startswith("Reading ")]
    assert (result.returncode, len(lines)) == (1, 1), result.stderr
    return lines[0]


def test_help_and_version_need_no_heavy_import():
    for arguments, text in [
        (["--version"], f"endstop {version('endstop')}\n"),
        (["serve", "--help"], "--max-model-len"),
        (["check", "--help"], "--whitespace-pattern"),
        (["sidecar", "--help"], "--upstream"),
        (["fit", "--help"], "--max-error"),
        ([], "{serve,sidecar,batch,eval,fit,check,precompile}"),
    ]:
        result = python("-X", "importtime", "-m", "endstop", *arguments)
        assert (result.returncode, text in result.stdout) == (0, True)
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert not imported & {"torch", "transformers", "fastapi", "numpy"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("acme/missing", "neither a folder nor a model"),
        ("not/a/hub/name", "neither a folder nor a model"),
        ("./missing", "is not a folder"),
        ("acme/gated", "is gated"),
        ("acme/empty", "has no config.json"),
        ("acme/sharded --revision v9", "no revision 'v9'"),
        ("acme/sharded --chat-template missing.jinja", "--chat-template: "),
        ("acme/sharded --whitespace-pattern x*", "--whitespace-pattern must match JSON whitespace"),
        ("acme/sharded --api-key hunter2 --api-key=", "--api-key: A key must"),
        ("acme/sharded --replicas 2", "--replicas above 1 needs --ray"),
        ("acme/sharded -tp 2", "tensor parallelism. Serve it with vLLM"),
        ("acme/lora", "base model, with --enable-lora --lora-modules NAME=acme/lora"),
        ("acme/awq", "gemv layout, which the worker can't run. Serve it with vLLM"),
    ],
)
def test_a_mistake_is_one_line_before_any_weights_download(hub, line, cause):
    message = refusal(*line.split(), env=hub.env)
    assert cause in message
    assert "hunter2" not in message
    assert not [file for file in hub.fetched if file.endswith(".safetensors")]


def test_a_port_in_use_is_found_before_the_hub_is_asked(hub):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert f"Port {port} is in use" in refusal("acme/sharded", "--port", port, env=hub.env)
    assert not hub.fetched


def test_a_misspelt_variable_is_pointed_out(hub):
    variables = {
        "ENDSTOP_API_KEYS": "hunter2",
        "ENDSTOP_MODEL": "acme/missing",
        "ENDSTOP_PORT": "0",
    }
    result = python("-m", "endstop", "serve", env=hub.env | variables)
    assert result.returncode == 1
    assert "Did you mean ENDSTOP_API_KEY?" in result.stderr
    assert "hunter2" not in result.stderr


FETCH = """
from endstop.checkpoint.hub import find_checkpoint
model = find_checkpoint("acme/sharded", None, with_code=False)
model.fetch_weights()
print(*sorted(path.name for path in model.folder.iterdir()))
"""


def test_only_the_needed_files_are_fetched_and_then_the_hub_is_not_needed(tmp_path):
    with local_hub(MODELS, tmp_path) as hub:
        assert python("-c", FETCH, env=hub.env).stdout.split() == sorted(NEEDED)
    assert hub.fetched == set(NEEDED)
    offline = hub.env | {"HF_HUB_OFFLINE": "1"}
    for env in (hub.env, offline):
        assert python("-c", FETCH, env=env).stdout.split() == sorted(NEEDED)
    assert "hub cache" in refusal("acme/awq", env=offline)
