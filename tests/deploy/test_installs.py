"""Endstop as users install it, far from the checkout. build_installs.py makes TEST_INSTALLS."""

import os
import shutil
import subprocess
import zipfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from numba.core.caching import InTreeCacheLocator

from endstop.worker.cpu.kernels.attention import write_kv
from endstop.worker.cpu.kernels.vectors import HAS_AVX2
from tests.api.caller import Caller
from tests.deploy.tools import ROOT, compose, output
from tests.endstop.cluster.clusters import on_ray, replicas
from tests.models import tiny_model
from tests.redis_server import redis_server
from tests.servers import Server, environment

FOLDER = Path(os.environ.get("TEST_INSTALLS", "")).absolute()
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("TEST_INSTALLS" not in os.environ, reason="`make test-all` builds them"),
]

PACKAGES = ("contract", "gateway", "grammar_cache", "worker")
# The kernels would be compiled anew for each environment, so only one test uses them.
PLAIN = {"ENDSTOP_CPU_KERNELS": "off", "ENDSTOP_CPU_THREADS": "1"}
SCRIPT = """
import sys
import contract, gateway, grammar_cache, worker
import endstop

with endstop.LLM(sys.argv[1]) as llm:
    reply = llm.complete("Hi", guided_choice=["yes"])
print(endstop.__file__, contract.OWNER, gateway.OWNER, grammar_cache.OWNER, worker.OWNER)
print(reply["choices"][0]["text"])
"""


def variables(extra=None):
    return environment({"PYTHONPATH": ""} | (extra or {}))


def run(name, program, *arguments, cwd, env=None):
    return output(FOLDER / name / "bin" / program, *arguments, cwd=cwd, env=variables(env))


def site_packages(name):
    [found] = (FOLDER / name).glob("lib/*/site-packages")
    return found


def expected_files():
    walk = os.walk(ROOT / "endstop", followlinks=True)
    files = {os.path.relpath(Path(top, name), ROOT) for top, _, names in walk for name in names}
    shipped = (".py", ".toml", ".typed", ".html", ".css", ".js")
    return {each for each in files if each.endswith(shipped)}


@pytest.fixture
def project(tmp_path):
    """A user's folder, whose modules have the names of our packages."""
    for name in PACKAGES:
        (tmp_path / f"{name}.py").write_text("OWNER = 'user'")
    return tmp_path


@contextmanager
def serving(name, command, cwd, env):
    here = {"ENDSTOP_MODEL": str(tiny_model()), "ENDSTOP_PORT": "0", "ENDSTOP_HOST": "127.0.0.1"}
    command, log = [FOLDER / name / "bin" / command[0], *command[1:]], cwd / "log"
    env = variables(env | PLAIN | here)
    with (
        log.open("w") as file,
        subprocess.Popen(command, cwd=cwd, env=env, stdout=file, stderr=file) as process,
    ):
        try:
            with httpx.Client(base_url=Server(process, log).url, timeout=120) as http:
                yield process.pid, Caller(http)
        finally:
            process.terminate()


@pytest.mark.parametrize("name", ["wheel", "sdist"])
def test_a_wheel_holds_only_the_package_and_its_metadata(name):
    [wheel] = (FOLDER / "sources" / name / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        files = {each for each in archive.namelist() if ".dist-info/" not in each}
    assert files == expected_files()


@pytest.mark.parametrize("name", ["git", "image"])
def test_a_git_url_and_the_dockerfile_install_the_same_files(name):
    [record] = site_packages(name).glob("endstop-*.dist-info/RECORD")
    files = {line.partition(",")[0] for line in record.read_text().splitlines()}
    files = {each for each in files if ".dist-info/" not in each and not each.endswith(".pyc")}
    assert files == expected_files() | {"../../../bin/endstop"}


@pytest.mark.parametrize("name", ["wheel", "editable"])
def test_a_script_beside_modules_with_our_names_gets_a_constrained_reply(name, project):
    """The other ways to install give the wheel's files, as the tests above show."""
    (project / "script.py").write_text(SCRIPT)
    printed = run(name, "python", "script.py", tiny_model(), cwd=project, env=PLAIN)
    origin, *words = printed.split()
    home = FOLDER / "sources" / name if name == "editable" else site_packages(name)
    assert Path(origin) == home / "endstop" / "__init__.py"
    assert words == ["user"] * 4 + ["yes"]


@pytest.mark.skipif(not HAS_AVX2, reason="the kernels need AVX2")
def test_precompile_saves_its_kernels_and_a_second_run_loads_them(tmp_path):
    """`make install` has just compiled them all, so the wheel starts with all but one of those."""
    source = site_packages("wheel") / "endstop/worker/cpu/kernels/attention.py"
    cache = tmp_path / "kernels" / InTreeCacheLocator.get_suitable_cache_subpath(str(source))
    left_out = shutil.ignore_patterns("*.pyc", "attention.write_kv*")
    shutil.copytree(write_kv.stats.cache_path, cache, ignore=left_out)
    env = {"NUMBA_CACHE_DIR": str(cache.parent), "NUMBA_DEBUG_CACHE": "1"}
    first = run("wheel", "endstop", "precompile", cwd=tmp_path, env=env)
    second = run("wheel", "endstop", "precompile", cwd=tmp_path, env=env)
    assert "data saved to" in first
    assert "data loaded from" in second
    assert "data saved to" not in second


def test_an_editable_install_has_no_generic_name(tmp_path):
    code = "import sys; from importlib.util import find_spec as find\n"
    code += "print(*filter(find, sys.argv[1:]))"
    printed = run("editable", "python", "-c", code, "endstop", *PACKAGES, cwd=tmp_path)
    assert printed.split() == ["endstop"]


@pytest.mark.parametrize("flag", ["--version", "--help"])
def test_version_and_help_import_no_torch(flag, tmp_path):
    code = (
        "import atexit, sys; from endstop.cli import main;"
        "atexit.register(lambda: print('torch' in sys.modules)); main()"
    )
    printed = run("wheel", "python", "-c", code, flag, cwd=tmp_path)
    assert "endstop" in printed
    assert printed.endswith("False\n")


@on_ray
def test_composes_command_starts_replicas_that_import_the_images_package(project):
    service = compose()["endstop"]
    with redis_server() as redis:
        env = service["environment"] | {"ENDSTOP_REDIS": redis.url}
        with serving("image", service["command"], project, env) as (pid, caller):
            assert caller.choice("Hi", guided_choice=["yes"])["text"] == "yes"
            for deployment in ("Gateway", "Worker"):
                [replica] = replicas(pid, deployment)
                # A replica passes its own `sys.path` to the grammars' fork server.
                [fork_server] = replica.children()
                paths = map(Path, fork_server.environ()["PYTHONPATH"].split(os.pathsep))
                holders = {path for path in paths if (path / "endstop").is_dir()}
                assert holders == {site_packages("image")}
