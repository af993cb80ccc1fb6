"""Install Endstop in each way, in new environments under FOLDER, for test_installs.py.

python -m tests.deploy.build_installs FOLDER    (it needs a package index)
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.deploy.image import HOME, instructions

ROOT = Path(__file__).parents[2]
_SYSTEM_STEPS = ("apt-get", "useradd")
_AUTHOR = "-c user.name=test -c user.email=test@localhost"
# pip compiles nothing, since few modules are ever imported. This compiles most of those that are.
_COMPILE_IMPORTS = (
    "PYTHONDONTWRITEBYTECODE= python -c 'import endstop.cluster.application,"
    " endstop.worker.cpu.precompile, pip._internal.commands.install,"
    " transformers.models.llama.modeling_llama'"
)
# Each runs in a clone of its own, since a build leaves files behind that the next would use.
_FROM_A_CLONE = {
    "wheel": "python -m pip wheel --no-deps -w dist . && python -m pip install dist/*.whl",
    # `build` makes the sdist, and then the wheel from that.
    "sdist": "python -m pip install build && python -m build && python -m pip install dist/*.whl",
    "git": 'python -m pip install "git+file://$PWD"',
    "editable": "python -m pip install -e .",
}


def dockerfile_steps():
    for verb, rest in instructions("cpu"):
        if verb in ("RUN", "COPY") and not (rest.startswith(_SYSTEM_STEPS) or HOME in rest):
            yield verb, rest


def copy(source, target, *ignored):
    """A symbolic link stays a link, as under Docker's COPY and in git."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, symlinks=True, ignore=shutil.ignore_patterns(*ignored))
    else:
        shutil.copy(source, target)


def run(command, environment, cwd):
    path = f"{environment / 'bin'}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PIP_QUIET": "1", "PIP_COMPILE": "0", "PYTHONPATH": ""}
    subprocess.run(command, shell=True, cwd=cwd, env=env, check=True, stdout=subprocess.DEVNULL)


def share_dependencies(image, environment):
    """Hard links spare each environment a minute of installing."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    shutil.copytree(image / "lib", environment / "lib", copy_function=os.link, dirs_exist_ok=True)


def follow_dockerfile(folder):
    image, workdir = folder / "image", folder / "sources" / "image"
    context = [line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line[0] == "!"]
    subprocess.run([sys.executable, "-m", "venv", image], check=True)
    for verb, rest in dockerfile_steps():
        if verb == "RUN":
            run(rest, image, workdir)
            continue
        if rest == ". .":  # The dependencies are in by now, and Endstop is not.
            run(_COMPILE_IMPORTS, image, ROOT)
            for name in _FROM_A_CLONE:
                share_dependencies(image, folder / name)
        for name in context if rest == ". ." else rest.split()[:-1]:
            copy(ROOT / name, workdir / name, "__pycache__")


def install_from_clones(folder):
    ignored = [line.rstrip("/") for line in (ROOT / ".gitignore").read_text().split()]
    origin = folder / "sources" / "origin"
    copy(ROOT, origin, ".git", *ignored)
    run(f"git init -q && git add . && git {_AUTHOR} commit -qm test", folder / "git", origin)
    for name, command in _FROM_A_CLONE.items():
        clone = f"git clone -q origin {name} && cd {name}"
        run(f"{clone} && {command}", folder / name, origin.parent)


if __name__ == "__main__":
    follow_dockerfile(Path(sys.argv[1]).absolute())
    install_from_clones(Path(sys.argv[1]).absolute())
