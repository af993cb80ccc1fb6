"""Whole starts and steps through Triton's real compiler and launcher, for each kind of card."""

import json
import os
import re
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.conftest import ROOT
from tests.worker.cuda import machine_code
from tests.worker.cuda.whole_starts import OTHER_KINDS, STARTS

# What one block may have on an A10 or an L4, and on an H100. The L4's sm89 adds only FP8
# instructions to sm80, which sm90 has too.
SHARED_KIB = {80: 99, 90: 227}
# Each torch's CUDA build requires exactly this Triton. Its CPU build, which CI has, names none.
TRITON_OF_TORCH = {"2.11.0": "3.6.0", "2.13.0": "3.7.1"}


def run_starts(capabilities, names):
    command = [sys.executable, "-m", "tests.worker.cuda.whole_starts", capabilities, *names]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture(scope="module")
def starts():
    """Packed products compile slowly, so the other kinds of them are tried on one card."""
    return run_starts(",".join(map(str, SHARED_KIB)), STARTS) + run_starts("90", OTHER_KINDS)


@pytest.fixture(scope="module")
def kernels(starts):
    return [kernel for start in starts for kernel in start["kernels"]]


def test_the_tested_triton_is_the_one_that_a_gpu_gets():
    assert version("triton") == TRITON_OF_TORCH[version("torch").partition("+")[0]]


@pytest.mark.slow
def test_each_model_starts_with_all_its_graphs_and_compiles_nothing_afterwards(starts):
    assert [start["start"] for start in starts] == [*STARTS, *OTHER_KINDS]
    for start in starts:
        assert (start["warnings"], start["compiled_late"]) == ([], []), start["start"]
        assert "Triton kernels and 47 graphs" in start["summary"]
        assert start["launches"] > 50  # These are the launches outside the graphs.


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_kernel_is_launched_and_fits_the_card(kernels, capability):
    its = [each for each in kernels if each["capability"] == capability]
    sources = "".join(path.read_text() for path in (ROOT / "worker/cuda/kernels").glob("*.py"))
    # The functions that return something are only called by other kernels.
    written = re.findall(r"@triton\.jit.*\ndef (\w+)\([^)]*\) -> None", sources)
    unused = {"rounded_to_fp8"} if capability == 80 else set()
    assert {each["name"] for each in its} == set(written) - unused
    kinds = {each["constants"]["KIND"] for each in its if each["name"] == "multiply"}
    others = ("fp8", "mxfp4", "Q8_0", "Q5_K", "Q6_K") if capability == 90 else ()
    assert kinds == {"dense", "int4", "int8", *others}
    # An argument is a constant where it is None, as these are for a text model.
    for name, for_images in (("attend", "last_seen"), ("mixed", "rows")):
        forms = {for_images in each["constants"] for each in its if each["name"] == name}
        assert forms == {False, True}
    assert max(each["shared_memory"] for each in its) <= SHARED_KIB[capability] * 1024


@pytest.mark.slow
def test_fp8_pages_are_read_with_the_cards_own_conversion_where_it_has_one(kernels):
    found = {(k["name"], k["capability"], k["converts_fp8"]) for k in kernels if k["fp8_pages"]}
    writes = {("write_kv", capability, False) for capability in SHARED_KIB}
    assert found == {("attend", 80, False), ("attend", 90, True), *writes}


@pytest.mark.slow
def test_no_kernel_overwrites_the_registers_of_a_running_wgmma(kernels):
    assert any(each["loop"]["HGMMA"] for each in kernels)
    assert [each for each in kernels if each["hazards"]] == []


@pytest.mark.slow
def test_decoded_weights_stay_in_registers(kernels):
    packed = [
        each["loop"]
        for each in kernels
        if (each["name"], each["capability"]) == ("multiply", 90)
        and each["constants"]["KIND"] != "dense"
    ]
    assert all(loop["HMMA"] for loop in packed)
    assert {(loop["BAR"], loop["STS"], loop["HGMMA"]) for loop in packed} == {(2, 0, 0)}


@pytest.mark.parametrize(
    ("unfinished", "write", "hazards"),
    [
        (0, "F2FP.BF16.F32.PACK_AB R41, R2, R3", []),
        (1, "F2FP.BF16.F32.PACK_AB R41, R2, R3", [0]),
        (1, "LDSM.16.M88.4 R37, [R2]", [0]),
        (1, "LOP3.LUT P0, R43, R2, 0xf, RZ, 0xc0, !PT", [0]),
        (1, "F2FP.BF16.F32.PACK_AB R44, R2, R3", []),
        (1, "STS [R2], R41", []),
    ],
)
def test_a_hazard_is_found_across_turns_of_a_loop(unfinished, write, hazards):
    listing = f"""
    .L_x_0:
        /*0000*/ {write} ;
        /*0010*/ HGMMA.64x16x16.F32.BF16 R24, R40, gdesc[UR4], R24, gsb0 ;
        /*0020*/ WARPGROUP.DEPBAR.LE gsb0, {unfinished:#x} ;
        /*0030*/ @P0 BRA `(.L_x_0) ;
        /*0040*/ EXIT ;
    """
    assert machine_code.wgmma_hazards(machine_code.parse(listing)) == hazards
