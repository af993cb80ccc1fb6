"""Endstop as users install it, far from the checkout. build_installs.py makes TEST_INSTALLS."""

import os
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.api.caller import Caller
from tests.conftest import SMOL
from tests.deploy.tools import compose, output
from tests.redis_server import redis_server
from tests.servers import Server, environment

FOLDER = Path(os.environ.get("TEST_INSTALLS", "")).absolute()
pytestmark = pytest.mark.skipif("TEST_INSTALLS" not in os.environ, reason="needs TEST_INSTALLS")


def check_serves(name, command, variables, log):
    # The kernels are tested elsewhere, and would be compiled anew for each environment.
    here = {
        "ENDSTOP_MODEL": SMOL,
        "ENDSTOP_PORT": "0",
        "ENDSTOP_CPU_KERNELS": "off",
        "PYTHONPATH": "",
    }
    command = [FOLDER / name / "bin" / command[0], *command[1:]]
    env = environment(variables | here)
    with (
        log.open("w") as file,
        subprocess.Popen(command, cwd=log.parent, env=env, stdout=file, stderr=file) as process,
    ):
        try:
            with httpx.Client(base_url=Server(process, log).url, timeout=120) as http:
                assert Caller(http).choice("Hi", guided_choice=["a", "b"])["text"] in ("a", "b")
        finally:
            process.terminate()


@pytest.mark.parametrize("name", ["wheel", "git"])
def test_a_package_serves_a_constrained_request(name, tmp_path):
    check_serves(name, ["endstop", "serve"], {}, tmp_path / "log")
    assert list((FOLDER / name).glob("lib/*/site-packages/endstop/py.typed"))


@pytest.mark.parametrize("flag", ["--version", "--help"])
def test_version_and_help_import_no_torch(flag, tmp_path):
    code = (
        "import atexit, sys; from endstop.cli import main;"
        "atexit.register(lambda: print('torch' in sys.modules)); main()"
    )
    printed = output(FOLDER / "wheel" / "bin" / "python", "-c", code, flag, cwd=tmp_path)
    assert "endstop" in printed
    assert printed.endswith("False\n")


def test_composes_command_and_variables_start_a_server_in_the_images_environment(tmp_path):
    service = compose()["endstop"]
    with redis_server() as redis:
        variables = service["environment"] | {"ENDSTOP_REDIS": redis.url}
        check_serves("image", service["command"], variables, tmp_path / "log")
