"""GGUF files on the Triton backend, against plain torch."""

import pytest

from tests.worker.cuda.models import INTERPRETED, models
from tests.worker.cuda.test_models import check_passes
from tests.worker.weights.gguf.make_fixtures import fixture

pytestmark = INTERPRETED
# Between them, these have a packed embedding, a tied head, experts and two types in one layer.
QUANTISED = ["gemma-Q8_0", "qwen3moe-Q4_K_M"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3-F32", *QUANTISED])
def test_a_file_matches_plain_torch(name):
    check_passes(*models(fixture(name)))
