"""`endstop serve` on the simulated device. The folder needs a config and a tokenizer.

SIMULATED_DEVICE names the speed. Pass `--device cpu`, so that the engine's process is a fork of
this one even on a machine with a GPU, and so has the patch below.
"""

import os
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

from endstop.cli import main
from loadtest.simulated.device import SPEEDS, SimulatedBackend
from loadtest.simulated.scripts import Scripts

if __name__ == "__main__":
    speed = SPEEDS[os.environ.get("SIMULATED_DEVICE", "slower")]
    backend = partial(SimulatedBackend, scripts=Scripts(Path(sys.argv[2])), speed=speed)
    with patch("endstop.worker.loading.choose_backend", backend):
        main()
