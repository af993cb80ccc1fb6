"""The imports of a server, which tests/forking.py does once for all the servers that it starts."""

import gc
import importlib

gc.disable()
for name in (
    "endstop.cli",
    "endstop.commands.batch.command",
    "endstop.commands.serve",
    "endstop.commands.sidecar",
    "endstop.server.http_server",
    "endstop.worker.loading",
    "endstop.worker.cpu.backend",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "xgrammar",
    "tests.forking",
):
    importlib.import_module(name)
gc.freeze()
