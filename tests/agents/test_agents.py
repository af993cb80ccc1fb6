"""Real agents, with their own defaults, each through a call, its result and an answer."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.gateway.puppet import serving

pytestmark = pytest.mark.slow
EXAMPLES, NPM = ROOT / "examples/agents", ROOT / ".venv/npm/node_modules"
needs_npm = pytest.mark.skipif(not NPM.exists(), reason="needs npm, and `make test-all`")
ANSWER = "It is 4.2 m."


def script(tool, key, value, result):
    """A Qwen that thinks, speaks and calls the tool, and answers once it has seen the result."""

    def say(prompt):
        if re.search(f"<tool_response>(?s:.*){result}", prompt):
            assert f"<parameter={key}>\n{value}\n</parameter>" in prompt
            return f"Now I know.\n</think>\n\n{ANSWER}"
        assert "<tool_response>" not in prompt, prompt[-2000:]
        call = f"<function={tool}>\n<parameter={key}>\n{value}\n</parameter>\n</function>"
        return f"I need it.\n</think>\n\nLet me look.\n\n<tool_call>\n{call}\n</tool_call>"

    return say


def run(command, url, folder):
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "OPENAI_BASE_URL": url,
        "OPENAI_API_KEY": "unused",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    done = subprocess.run(
        command, env=env, cwd=folder, input="", capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.strip()


ANTHROPIC_EXAMPLES = [
    "anthropic_sdk.py",
    "pydantic_ai_anthropic.py",
    pytest.param("vercel_ai_anthropic.mjs", marks=needs_npm),
]


def run_with_anthropics_api(example, url, model, folder):
    """The example's answer, and each turn's cached and total prompt tokens."""
    (folder / "node_modules").symlink_to(NPM)
    program = "node" if example.endswith(".mjs") else sys.executable
    command = [program, shutil.copy(EXAMPLES / example, folder), url.removesuffix("/v1"), model]
    counts = r"(\d+) of (\d+) prompt tokens were cached.\n"
    output = run(command, url, folder)
    turns = [(int(cached), int(total)) for cached, total in re.findall(counts, output)]
    return re.sub(counts, "", output), turns


TIDE = script("get_tide", "port", "Brest", r"4\.2 m at Brest")


@pytest.mark.parametrize("example", ["openai_agents.py", "with_litellm.py"])
def test_python_agents(example, tmp_path):
    with serving(TIDE, model="org/tiny") as url:
        assert run([sys.executable, EXAMPLES / example, "org/tiny"], url, tmp_path) == ANSWER


@needs_npm
def test_the_vercel_ai_sdk(tmp_path):
    (tmp_path / "node_modules").symlink_to(NPM)
    with serving(TIDE, store_responses=True) as url:
        example = shutil.copy(EXAMPLES / "vercel_ai.mjs", tmp_path)
        assert run(["node", example, "tiny"], url, tmp_path) == ANSWER


@needs_npm
def test_vercels_anthropic_provider_sends_its_thinking_back(tmp_path):
    def say(prompt):
        assert "<tool_response>" not in prompt or "I need it." in prompt
        return TIDE(prompt)

    with serving(say) as url:
        assert (
            run_with_anthropics_api("vercel_ai_anthropic.mjs", url, "tiny", tmp_path)[0] == ANSWER
        )


PATCH = "*** Begin Patch\n*** Add File: tide.txt\n+4.2 m\n*** End Patch"


@needs_npm
@pytest.mark.parametrize(
    ("model", "say"),
    [
        ("tiny", script("exec_command", "cmd", "echo $((6 * 7))", "42")),
        ("gpt-5.5", script("apply_patch", "input", PATCH, r"tide\.txt")),
    ],
    ids=["shell", "patch"],
)
def test_codex(tmp_path, model, say):
    with serving(say, model) as url:
        settings = [
            "model_provider=endstop",
            f'model_providers.endstop={{name="Endstop", base_url="{url}"}}',
            "analytics.enabled=false",
            "check_for_update_on_startup=false",
        ]
        flags = ["--skip-git-repo-check", "--sandbox", "workspace-write", "--model", model]
        flags += [word for setting in settings for word in ("-c", setting)]
        assert run([NPM / ".bin/codex", "exec", *flags, "Go."], url, tmp_path) == ANSWER
