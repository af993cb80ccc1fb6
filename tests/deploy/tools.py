"""The deployment's files, read through the programs that users read them with."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy" / "helm"


def need(*programs):
    if missing := [each for each in programs if not shutil.which(each)]:
        pytest.skip(f"needs {', '.join(missing)}, which .ci/run installs")


def output(*command, **options):
    need(str(command[0]))
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def rendered(example, *settings, **values):
    flags = ["-f", CHART / "examples" / f"{example}.yaml", *(f"--set={each}" for each in settings)]
    flags += [f"--set-json={name}={json.dumps(value)}" for name, value in values.items()]
    return list(filter(None, yaml.safe_load_all(output("helm", "template", "a", CHART, *flags))))


def only(kind, objects, name="a-endstop"):
    [found] = [each for each in objects if (each["kind"], each["metadata"]["name"]) == (kind, name)]
    return found


def compose(*overrides):
    files = [word for name in ("docker-compose.yml", *overrides) for word in ("-f", ROOT / name)]
    return json.loads(output("docker-compose", *files, "config", "--format", "json"))["services"]
