import json
import re
from random import Random

import pytest
import torch

from endstop.worker.cuda.inputs import BUCKETS
from endstop.worker.loading import load
from endstop.worker.model.batch import Batch
from endstop.worker.options import WorkerOptions
from loadtest import __main__ as tool
from loadtest import quality
from loadtest.client import Run, TimedReply, _read, drive
from loadtest.harness.tokenizer import write_tiktoken
from loadtest.scoring import judge, score
from loadtest.shapes import SHAPES, active_bytes, config_of, made_up_vocabulary
from loadtest.simulated import __main__ as simulated
from loadtest.simulated.device import SPEEDS, SimulatedBackend
from loadtest.workloads import WORKLOADS, extraction, free_text
from tests.servers import smol_server

OBJECT = {"response_format": {"json_schema": {"schema": {"type": "object"}}}}
QUICK = ["--requests", "2", "--rounds", "1", "--seed", "0", "--pause", "0"]


@pytest.mark.slow
def test_every_workload_is_served_and_counted_alike_streamed_and_whole():
    bodies = [make(Random(0)) | {"seed": 1} for make in WORKLOADS.values()]
    streamed, whole = (drive(smol_server().url, bodies, 6, stream) for stream in (True, False))
    assert [(r.text, r.tokens) for r in streamed.replies] == [
        (r.text, r.tokens) for r in whole.replies
    ]
    assert set(map(judge, bodies, streamed.replies)) == {"valid"}


@pytest.mark.parametrize(
    ("body", "reply", "verdict"),
    [
        (OBJECT, TimedReply("{", finish_reason="stop"), "invalid"),
        (OBJECT, TimedReply("[]", finish_reason="stop"), "invalid"),
        (OBJECT, TimedReply("{}", finish_reason="length", closed_early=True), "closed early"),
        (OBJECT, TimedReply("{}"), "failed"),
        ({"stop": ["b"]}, TimedReply("abc", finish_reason="length"), "invalid"),
    ],
)
def test_a_broken_wrong_or_closed_reply_is_not_counted_as_valid(body, reply, verdict):
    assert judge(body, reply) == verdict
    assert score("", "", "", [[OBJECT | body]], [Run([reply], 1)]).headline == 0


def test_empty_chunks_and_the_gaps_between_others_are_counted():
    reply = TimedReply()
    deltas = [{"role": "assistant"}, {"content": "a"}, {"content": ""}, {}, {"content": "b"}]
    for seconds, delta in enumerate(deltas):
        _read(reply, {"choices": [{"delta": delta}]}, seconds)
    figures = score("", "", "", [[{}]], [Run([reply], 1)])
    assert figures.empty_chunks == 2
    assert (figures.first_token_ms[0], figures.between_tokens_ms[0]) == (1000, 3000)


@pytest.mark.slow
def test_a_comparison_gives_a_table_json_and_a_chart(capsys, tmp_path):
    url, files = smol_server().url, [tmp_path / "out.json", tmp_path / "out.svg"]
    options = ["--rates", "50", "--json", str(files[0]), "--chart", str(files[1])]
    tool.main([f"a={url}", f"b={url}/v1", "--workloads", "extraction", *options, *QUICK])
    *_, first, last = capsys.readouterr().out.splitlines()
    assert re.match(r"\| extraction \| 50 a second \| a \| .* documents/s \| [\d.]+ \(", first)
    assert re.match(r".*\| b \| [\d.]+ valid documents/s \|  \|", last)
    assert [each["verdicts"] for each in json.loads(files[0].read_text())["results"]] == [
        {"valid": 2}
    ] * 2
    assert "extraction: valid documents/s" in files[1].read_text()


def test_a_failed_request_ends_a_measurement_with_its_cause():
    with pytest.raises(SystemExit, match="temperature"):
        drive(
            smol_server().url,
            [extraction(Random(0)), free_text(Random(0)) | {"temperature": -1}],
            2,
        )


@pytest.mark.slow
def test_quality_is_that_of_a_small_model_that_works():
    assert 5 < quality.perplexity(quality.logprobs(smol_server().url, 1)) < 50
    assert 0.3 < quality.accuracy(smol_server().url, 4) <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "device", "steps"), [("engine", "quicker", 10), ("http", "slower", 80)]
)
def test_the_simulated_device_runs_each_kind_of_work(part, device, steps, tmp_path, capsys):
    write_tiktoken(made_up_vocabulary(999).tokens[:-1], tmp_path / "tokens")
    sizes = ["--rounds=1", "--sequences=2", f"--steps={steps}"]
    simulated.main([str(tmp_path / "tokens"), f"--parts={part}", f"--devices={device}", *sizes])
    out = capsys.readouterr().out
    assert "SIMULATED" in out
    assert out.count("| 2 | A grammar and penalties |") == 1


def test_a_simulated_pass_costs_one_replay_or_else_every_launch(tmp_path, monkeypatch):
    config_of(**SHAPES["qwen3-8b"], max_position_embeddings=2**14).save_pretrained(tmp_path)
    largest, launches = BUCKETS[-1], []
    options = WorkerOptions(load_format="dummy", drafts=False, max_num_batched_tokens=2 * largest)
    backend = SimulatedBackend(options, None, SPEEDS["quicker"])
    monkeypatch.setattr("endstop.worker.loading.choose_backend", lambda _: backend)
    monkeypatch.setattr("loadtest.simulated.device.spend_on_launches", launches.append)
    model = load(tmp_path, made_up_vocabulary(999), options).core.model

    @torch.inference_mode()
    def cost(tokens):
        launches.clear()
        before = backend.clock.busy_seconds
        model.forward(Batch.dummy(tokens, outputs=1))
        return sum(launches), pytest.approx(backend.clock.busy_seconds - before)

    assert [cost(64), cost(256)] == [(14, 0.005), (14, 0.010)]
    assert (cost(largest)[0], cost(largest + 1)[0]) == (14, 13 + 11 * 36)


def test_a_step_reads_the_published_number_of_active_weights():
    llama, mixture = (config_of(**SHAPES[name]) for name in ("llama-8b", "qwen3-30b-a3b"))
    # The published counts include the embedding, of which a step reads one row.
    assert active_bytes(llama) / 2 + 128_256 * 4096 == pytest.approx(8.03e9, rel=0.01)
    assert active_bytes(mixture) / 2 + 151_936 * 2048 == pytest.approx(3.3e9, rel=0.02)
    assert active_bytes(mixture, sequences=999) / 2 == pytest.approx(30.2e9, rel=0.01)
