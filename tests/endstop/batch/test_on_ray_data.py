"""`endstop batch --ray`, through the loss of a worker and of the job itself."""

import contextlib
import os
import re
import signal

import psutil
import pytest

from tests.endstop.batch.jobs import BatchRun
from tests.endstop.cluster.clusters import family, on_ray, require_ray
from tests.models import tiny_smol

pytestmark = [on_ray, pytest.mark.slow]


def test_a_killed_worker_and_a_killed_job_each_lose_no_row(tmp_path):
    require_ray()
    model = ("--model", tiny_smol(), "--cpu-threads", 1, "--cpu-kernels", "off")
    job = BatchRun(tmp_path, 400, *model, "--concurrency", 8)
    job.wait_for(20, process := job.start())
    process.kill()
    process.wait()

    process = job.start("--ray", before=os.getpid)
    try:
        job.wait_for(job.written() + 40, process)
        [worker] = re.findall(r"ready in process (\d+)", job.said())
        assert int(worker) in [each.pid for each in family(process.pid)]
        assert job.written() < 300
        os.kill(int(worker), signal.SIGKILL)
        assert process.wait(240) == 0, job.said()
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(process.pid).terminate()
    assert job.said().count("ready in process") == 2
    job.check_whole()
