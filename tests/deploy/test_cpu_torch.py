"""Fetching torch's CPU build, from an index on loopback that holds what torch's own does."""

import functools
import json
import os
import re
import shlex
import sys
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import requires
from string import Template

import pytest
from packaging.requirements import Requirement

from tests.deploy import image
from tests.deploy.tools import ROOT, output

TORCHS_INDEX = "https://download.pytorch.org/whl/cpu"
VERSION = re.search(r"^torch==(.*)", (ROOT / "constraints.txt").read_text(), re.M)[1] + "+cpu"


def add_wheel(index, name, version, needs=()):
    (folder := index / name).mkdir()
    stem = f"{name.replace('-', '_')}-{version}"
    fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {n}" for n in needs)]
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(["Metadata-Version: 2.1", *fields]))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0")


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """Torch, and a release of each thing that it needs. None is the release that we pin."""
    folder = tmp_path_factory.mktemp("index")
    needs = [each for each in requires("torch") if ";" not in each]
    add_wheel(folder, "torch", VERSION, needs)
    for need in map(Requirement, needs):
        add_wheel(folder, need.name, next((each.version for each in need.specifier), "1.0"))
    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def commands_of_make():
    return output("make", "--dry-run", "TORCH=cpu", ".venv/new.installed", cwd=ROOT).splitlines()


def commands_of_the_image():
    known = image.variables("cpu", "", ("ENV", "ARG"))
    steps = [rest for verb, rest in image.instructions("cpu") if verb == "RUN"]
    return [Template(step).safe_substitute(known) for step in steps]


@pytest.mark.parametrize("commands", [commands_of_make, commands_of_the_image])
def test_torch_alone_comes_from_its_index_and_the_next_step_brings_the_rest(commands, index):
    first, second = (each for each in commands() if "-c constraints.txt" in each)
    assert "--no-deps" not in second
    words = shlex.split(first.partition("pip install")[2].replace(TORCHS_INDEX, index))
    assert index in words
    trial = ("--dry-run", "--ignore-installed", "--quiet", "--no-cache-dir", "--report", "-")
    env = {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    report = output(sys.executable, "-m", "pip", "install", *trial, *words, cwd=ROOT, env=env)
    chosen = [each["metadata"] for each in json.loads(report)["install"]]
    assert [(each["name"], each["version"]) for each in chosen] == [("torch", VERSION)]
