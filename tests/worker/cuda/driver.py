"""Triton's own compiler, launcher and CUDA driver class, over the stand-in in libcuda.c."""

import ctypes
import subprocess
from pathlib import Path

import triton
from triton.backends.nvidia.driver import CudaDriver, include_dirs


def install_driver(patch, folder, capabilities):
    """From here on, each launch is replayed on a card of each compute capability.

    It returns the driver's count of launches. Triton must not be interpreting.
    """
    path, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("libcuda.c")
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{path.name}", f"-I{include_dirs[0]}"]
    subprocess.run(["cc", *flags, source, "-o", path], check=True)
    library = ctypes.CDLL(path)
    patch.setenv("TRITON_LIBCUDA_PATH", str(folder))
    triton.runtime.driver.set_active(driver := CudaDriver())
    driver.get_device_capability = lambda device: divmod(device, 10)
    driver.get_current_stream = lambda device: 0

    def run_on_each(*args, run=triton.JITFunction.run, **named):
        for capability in capabilities:
            driver.get_current_device = lambda device=capability: device
            run(*args, **named)

    patch.setattr(triton.JITFunction, "run", run_on_each)
    return ctypes.c_int.in_dll(library, "launches")
