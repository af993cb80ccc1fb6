"""Install Endstop in three new environments under FOLDER, for test_installs.py. It needs an index.

python -m tests.deploy.build_installs FOLDER
"""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[2]
_SYSTEM_STEPS = ("apt-get", "useradd")
_copy_source = partial(shutil.copytree, ignore=shutil.ignore_patterns("__pycache__"))


def dockerfile_steps(*stages):
    stage = None
    for line in (ROOT / "deploy" / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        verb, _, rest = line.partition(" ")
        stage = rest.split()[-1] if verb == "FROM" else stage
        if stage in stages and verb in ("RUN", "COPY") and not rest.startswith(_SYSTEM_STEPS):
            yield verb, rest


def main(folder):
    def run(name, command):
        path = f"{folder / name / 'bin'}:{os.environ['PATH']}"
        env = os.environ | {"PATH": path, "PIP_QUIET": "1"}
        subprocess.run(command, shell=True, cwd=folder / "src", env=env, check=True)

    (folder / "src").mkdir(parents=True)
    context = [line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line[0] == "!"]
    for name in ("image", "wheel", "git"):
        subprocess.run([sys.executable, "-m", "venv", folder / name], check=True)
    for verb, rest in dockerfile_steps("base", "cpu"):
        if verb == "RUN":
            run("image", rest)
            continue
        if rest == ". .":
            # The dependencies are in by now. Links to them spare the others a minute each.
            for name in ("wheel", "git"):
                shutil.rmtree(folder / name / "lib")
                shutil.copytree(
                    folder / "image" / "lib", folder / name / "lib", copy_function=os.link
                )
        for name in context if rest == ". ." else rest.split()[:-1]:
            copy = _copy_source if (ROOT / name).is_dir() else shutil.copy
            copy(ROOT / name, folder / "src" / name)
        if rest == ". .":
            author = "-c user.name=test -c user.email=test@localhost"
            run("git", f"git init -q && git add . && git {author} commit -qm test")
    run("wheel", "pip wheel --no-deps -w ../dist . && pip install ../dist/*.whl")
    run("git", f"pip install git+{(folder / 'src').as_uri()}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
