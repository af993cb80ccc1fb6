"""The sidecar's tokenizer, in a pod where vLLM fills the model cache as root."""

import json
import os
import sys
import tempfile
from pathlib import Path

import pytest

from tests.deploy import image
from tests.deploy.tools import only, output, rendered
from tests.endstop.checkpoint.local_hub import COMMIT, local_hub

pytestmark = pytest.mark.slow

NAME = "made/up"
# Transformers fetches no vocab.json where there is a tokenizer.json, but the sidecar asks for it.
VLLMS = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
FILES = {name: json.dumps({"is": name}).encode() for name in (*VLLMS, "vocab.json")}
VLLM = """
import sys, huggingface_hub as hub
name, revision, *files = sys.argv[1:]
hub.snapshot_download(name, revision=revision, allow_patterns=files)
"""
# Another user may not be able to read this Python, so a first try as root does all the imports.
SIDECAR = """
import contextlib, os, sys, tempfile
from endstop.checkpoint.hub import find_checkpoint
name, user, group = sys.argv[1:]
with contextlib.suppress(Exception), tempfile.TemporaryDirectory() as elsewhere:
    find_checkpoint(name, None, False, elsewhere)
os.setgroups([int(group)]), os.setgid(int(user)), os.setuid(int(user))
checkpoint = find_checkpoint(name, None, False)
print(*(checkpoint.read_json(file)["is"] for file in ("tokenizer.json", "chat_template.jinja")))
"""


@pytest.fixture
def root():
    """A pod's files. Unlike `tmp_path`, any user can enter it."""
    if os.geteuid():
        pytest.skip("only root can be two users")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def make_folder(path, user, group, mode):
    path.mkdir(parents=True)
    os.chown(path, user, group)
    path.chmod(mode)


def variables(container, root, hub, given):
    env = given | {each["name"]: each["value"] for each in container["env"]}
    env = {name: f"{root}{value}" if value[:1] == "/" else value for name, value in env.items()}
    return env | {"HF_ENDPOINT": hub.env["HF_ENDPOINT"], "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.mark.parametrize(
    ("values", "revision"),
    [
        ((), "main"),
        ((f"settings.tokenizer={NAME}",), "main"),
        ((f"vllm.args[0]=--revision={COMMIT}",), COMMIT),
        (("vllm.env[0].name=HF_HUB_CACHE", "vllm.env[0].value=/models/other"), "main"),
    ],
    ids=["as shipped", "a named tokenizer", "a pinned revision", "a moved cache"],
)
def test_the_sidecars_user_gets_the_tokenizer_and_template(root, values, revision):
    pod = only("Deployment", rendered("sidecar", *values))["spec"]["template"]["spec"]
    sidecar, vllm = pod["containers"]
    user, group = sidecar["securityContext"]["runAsUser"], pod["securityContext"]["fsGroup"]
    make_folder(root / "models", 0, group, 0o2775)
    make_folder(root / image.HOME.strip("/"), user, user, 0o755)
    with local_hub({NAME: FILES}, root) as hub:
        env = variables(vllm, root, hub, {})
        output(sys.executable, "-c", VLLM, NAME, revision, *VLLMS, env=env, umask=0o022)
        env = variables(sidecar, root, hub, image.variables("cpu", "") | {"HOME": image.HOME})
        printed = output(sys.executable, "-c", SIDECAR, NAME, str(user), str(group), env=env)
    assert printed.split() == ["tokenizer.json", "chat_template.jinja"]


@pytest.mark.parametrize("name", ["HF_HOME", "HF_HUB_OFFLINE"])
def test_a_users_own_variable_takes_the_place_of_the_charts(name):
    objects = rendered("sidecar", f"env[0].name={name}", "env[0].value=theirs")
    sidecar, _ = only("Deployment", objects)["spec"]["template"]["spec"]["containers"]
    of_the_hub = [each for each in sidecar["env"] if each["name"].startswith("HF_")]
    assert of_the_hub == [{"name": name, "value": "theirs"}]
