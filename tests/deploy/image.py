"""What deploy/Dockerfile says."""

import shlex
import subprocess
from pathlib import Path
from string import Template

DOCKERFILE = Path(__file__).parents[2] / "deploy" / "Dockerfile"
HOME = "/home/endstop/"


def instructions(target):
    """Each verb of the base and then of the target, with the rest of its line."""
    stage = None
    for line in DOCKERFILE.read_text().replace("\\\n", "").splitlines():
        verb, _, rest = line.partition(" ")
        stage = rest.split()[-1] if verb == "FROM" else stage
        if stage in ("base", target):
            yield verb, rest


def variables(target, path, verbs=("ENV",)):
    """`path` stands for the PATH of Python's own image."""
    found = {"PATH": path}
    for verb, rest in instructions(target):
        if verb in verbs:
            words = shlex.split(Template(rest).substitute(found))
            found |= dict(word.split("=", 1) for word in words)
    return found


def fill_home(folder):
    """Run the steps that write to the user's home, with this folder in its place."""
    for verb, rest in instructions("cpu"):
        if verb == "RUN" and HOME in rest:
            subprocess.run(rest.replace(HOME, f"{folder}/"), shell=True, check=True)
