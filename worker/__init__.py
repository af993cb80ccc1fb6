"""The inference worker: scheduling, the KV cache, the forward pass and masked sampling."""

import os

# An idle OpenMP thread spins for many milliseconds by default, on a core that the event loop or
# another OpenMP thread needs. This count is long enough for the gaps within a pass. OpenMP reads
# it when torch is imported.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")
