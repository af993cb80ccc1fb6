"""Python runs this in every process of a cluster that has this folder on PYTHONPATH.

It refuses and records any call beyond loopback. In a worker, it paces the steps, and obeys an
order in a file named after the process. With POD_IP, it gives Ray that as the machine's address.
"""

import gc
import os
import sys
import threading
import time
from importlib.machinery import PathFinder
from pathlib import Path

FOLDER = Path(os.environ["SABOTEUR"])
STEP_SECONDS = 0.01


def refuse_outward_calls(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if host not in ("127.0.0.1", "::1", "localhost"):
        with (FOLDER / "outward").open("a") as record:
            print(host, sys.orig_argv[:3], file=record)
        raise OSError(f"{host} is beyond loopback")


class PodAddress:
    """Ray would take the address of the route to a public host, and listen there."""

    def find_spec(self, name, path, target=None):
        if name != "ray._common.network_utils":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_replace(module):
            execute(module)
            module.node_ip_address_from_perspective = lambda address=None: os.environ["POD_IP"]

        spec.loader.exec_module = execute_and_replace
        return spec


def tamper_with_steps():
    while not (core := getattr(sys.modules.get("endstop.worker.step.core"), "EngineCore", None)):
        time.sleep(0.5)
    step, order = core.step, FOLDER / str(os.getpid())

    def obedient_step(self):
        # The file is empty for a moment, while the test writes it.
        if order.exists() and (fault := order.read_text()):
            if fault == "stick":
                threading.Event().wait()
            if fault != "crawl":
                raise RuntimeError("sabotage")
            time.sleep(10 * STEP_SECONDS)
        time.sleep(STEP_SECONDS)
        return step(self)

    core.step = obedient_step


# A cluster's start is mostly imports, and a fifth of their time goes to collecting no garbage.
gc.set_threshold(100_000)
sys.addaudithook(refuse_outward_calls)
if "POD_IP" in os.environ:
    sys.meta_path.insert(0, PodAddress())
if any("default_worker" in word for word in sys.orig_argv):
    threading.Thread(target=tamper_with_steps, daemon=True).start()
