"""Suppressed tokens, in the sampling kernel."""

from endstop.worker.cuda.sampler import TritonSampler
from tests.worker.cuda.models import DEVICE, GPU, INTERPRETED
from tests.worker.decode.test_sampler import WIDTH
from tests.worker.decode.test_suppression import check_suppression

pytestmark = INTERPRETED


def test_the_kernel_suppresses():
    check_suppression(TritonSampler(WIDTH, [], DEVICE), 200 if GPU else 12, DEVICE)
