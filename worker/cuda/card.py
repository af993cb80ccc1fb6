"""Whether there is a GPU that the worker can use, and whether it still works."""

import torch

from endstop.contract.errors import StartupError

_OLDEST = (8, 0)
_INSTEAD = "or pass --device cpu"


def use_gpu(asked: bool) -> bool:
    """A GPU that is there but can't be used is an error, not a reason to serve on the CPU."""
    if not torch.cuda.is_available():
        # This count comes from the driver's management library, which any version has.
        if torch.cuda.device_count():
            raise StartupError(
                f"torch, built for CUDA {torch.version.cuda}, can't use this machine's NVIDIA "
                f"driver ({_why_unavailable()}). Update the driver, install a torch that is built "
                f"for it, {_INSTEAD}"
            )
        if asked:
            raise StartupError(
                "--device cuda: torch finds no CUDA device. Check that this process can see "
                f"the GPU, {_INSTEAD}"
            )
        return False
    if (capability := torch.cuda.get_device_capability()) < _OLDEST:
        raise StartupError(
            f"the {torch.cuda.get_device_name()} has compute capability {capability[0]}."
            f"{capability[1]}, and the kernels need 8.0 (an A10, A100, L4, RTX 30 or later). "
            f"Run `endstop sidecar` in front of a server that supports it, {_INSTEAD}"
        )
    return True


def _why_unavailable() -> str:
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return str(error).partition(". ")[0]
    return "it finds no device"


def check_device(error: Exception) -> None:
    """Raise if a step failed with a CUDA error, since most are sticky and fail every launch."""
    if isinstance(error, torch.AcceleratorError) and "out of memory" not in str(error):
        raise error
    # Triton and cuBLAS report such a fault as a plain RuntimeError, but it shows here again.
    torch.cuda.synchronize()
