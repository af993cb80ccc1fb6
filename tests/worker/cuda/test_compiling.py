import os
import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT

# An A100 has 163 KiB of shared memory for a block and an H100 227, but an A10 and an L4 only 99.
# The sm80 build stands in for the A10 and the L4, so it is held to their limit.
SHARED_KIB = {80: 99, 90: 227}


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_kernel_compiles_and_fits_the_cards(capability):
    command = [sys.executable, "-m", "tests.worker.cuda.compile_triton", str(capability)]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    shared_memory = dict(line.rsplit(" ", 1) for line in result.stdout.splitlines())
    sources = "".join(path.read_text() for path in (ROOT / "worker/cuda/kernels").glob("*.py"))
    # The functions that return something are only called by other kernels.
    kernels = re.findall(r"@triton\.jit.*\ndef (\w+)\([^)]*\) -> None", sources)
    assert {name.split()[0] for name in shared_memory} == set(kernels)
    assert max(map(int, shared_memory.values())) <= SHARED_KIB[capability] * 1024
