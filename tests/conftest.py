import os

import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is imported.
os.environ.setdefault("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
