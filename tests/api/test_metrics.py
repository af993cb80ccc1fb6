import json
import re
import shutil
import subprocess
import time

import httpx
import pytest

from tests.gateway.wire import samples

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="Prometheus is not installed (Debian's package is `prometheus`)",
)


def eventually(find):
    deadline = time.monotonic() + 60
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


@pytest.fixture
def prometheus(base_url, tmp_path):
    """Ask a real Prometheus, which scrapes the server, for one number."""
    job = {"job_name": "endstop", "static_configs": [{"targets": [base_url.split("//")[1]]}]}
    config, log = tmp_path / "prometheus.yml", tmp_path / "log"
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    command = [
        "prometheus",
        f"--config.file={config}",
        f"--storage.tsdb.path={tmp_path / 'data'}",
        "--web.listen-address=127.0.0.1:0",
    ]
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            eventually(lambda: "ready to receive" in log.read_text())
            address = re.search(r'"Listening on" address=(\S+)', log.read_text())[1]

            def ask(query):
                reply = httpx.get(f"http://{address}/api/v1/query", params={"query": query})
                return next((float(each["value"][1]) for each in reply.json()["data"]["result"]), 0)

            yield ask
        finally:
            process.kill()


@needs_prometheus
def test_prometheus_sees_the_tokens_that_replies_report(prometheus, caller):
    eventually(lambda: prometheus("up"))
    names = ("generation_tokens_total", "prompt_tokens_total", "e2e_request_latency_seconds_count")
    before = [prometheus(f"endstop_{name}") for name in names]
    usage = caller.chat("Name a river.", max_tokens=5, n=2).json()["usage"]
    added = (usage["completion_tokens"], usage["prompt_tokens"], 1)
    expected = [old + new for old, new in zip(before, added, strict=True)]
    eventually(lambda: [prometheus(f"endstop_{name}") for name in names] == expected)
    assert prometheus("histogram_quantile(0.5, endstop_time_to_first_token_seconds_bucket)") > 0
    assert prometheus("sum(resets(endstop_generation_tokens_total[1m]))") == 0


@needs_prometheus
def test_promtool_finds_no_fault(http):
    text = http.get("/metrics").text
    checked = subprocess.run(
        ["promtool", "check", "metrics"], input=text, text=True, capture_output=True, check=False
    )
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


def test_a_client_that_leaves_gives_its_pages_back(http):
    def busy():
        gauges = ("endstop_kv_cache_usage_perc", "endstop_num_requests_running")
        found = samples(http.get("/metrics").text)
        return sum(value for name, value in found.items() if name.startswith(gauges))

    endless = {"prompt": "1, 2,", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with http.stream("POST", "/v1/completions", json=endless):
        assert eventually(busy)
    assert eventually(lambda: not busy())
