import subprocess

import pytest

from tests.processes import wait_until
from tests.prometheus_server import needs_prometheus, prometheus


@pytest.mark.slow
@needs_prometheus
def test_prometheus_sees_the_tokens_that_replies_report(base_url, tmp_path, caller):
    names = ("generation_tokens_total", "prompt_tokens_total", "e2e_request_latency_seconds_count")
    # Replicas in a cluster report once a second. One seen busy and then idle has reported it all.
    endless = {"prompt": "1, 2,", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with caller.http.stream("POST", "/v1/completions", json=endless):
        wait_until(lambda: not caller.is_idle())
    wait_until(caller.is_idle)
    with prometheus(base_url, tmp_path) as ask:
        wait_until(lambda: ask("up"))
        before = [ask(f"endstop_{name}") for name in names]
        usage = caller.chat("Name a river.", max_tokens=5, n=2).json()["usage"]
        added = (usage["completion_tokens"], usage["prompt_tokens"], 1)
        expected = [old + new for old, new in zip(before, added, strict=True)]
        wait_until(lambda: [ask(f"endstop_{name}") for name in names] == expected)
        assert ask("histogram_quantile(0.5, endstop_time_to_first_token_seconds_bucket)") > 0
        assert ask("sum(resets(endstop_generation_tokens_total[1m]))") == 0


@needs_prometheus
def test_promtool_finds_no_fault(http):
    text = http.get("/metrics").text
    checked = subprocess.run(
        ["promtool", "check", "metrics"], input=text, text=True, capture_output=True, check=False
    )
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
