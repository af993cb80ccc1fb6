"""A task that drops its guesses, against the same task without that. The model is random."""

import json

import pytest

from endstop.gateway.tasks.guesses import guessed_pointers
from tests.api.caller import record
from tests.models import tiny_model
from tests.servers import serve
from tests.tasks import save_task

QUOTE = {"type": ["string", "null"], "x-quote": True, "maxLength": 9}
PROPERTIES = {"a/é": QUOTE, "sure": QUOTE | {"type": "string"}, "kind": {"enum": ["x", None]}}
SCHEMA = record(**PROPERTIES, last=QUOTE)
NULLABLE_QUOTES = {"/a~1é": "a/é", "/last": "last"}
TEXT = "Zoë went to Tromsø"
METHODS = ["unfitted", "examples"]


@pytest.fixture(scope="module")
def base_url(tmp_path_factory):
    folder, pairs = tmp_path_factory.mktemp("tasks"), []
    outputs = {"json": SCHEMA, "disable_any_whitespace": True}
    for method in METHODS:
        for name, drops in ((method, False), (f"{method}-drops", True)):
            fields = {"method": method, "drops_guesses": drops, "structured_outputs": outputs}
            pairs.append(f"{name}={save_task(tiny_model(), folder / name, **fields)}")
    with serve("--task", *pairs, "--cpu-threads", 1, "--cpu-kernels", "off") as server:
        yield server.url


@pytest.mark.parametrize("method", METHODS)
def test_only_overruled_quotes_that_may_be_null_are_dropped(caller, method):
    dropped = 0
    for seed in range(4):
        options = {"temperature": 1, "seed": seed, "max_tokens": 120}
        plain, reply = (
            caller.chat(TEXT, model=name, **options).json() for name in (method, f"{method}-drops")
        )
        [before], [after] = plain["choices"], reply["choices"]
        document, reports = json.loads(before["message"]["content"]), []
        for report in before["fields"]:
            pointer = report["pointer"]
            if pointer in NULLABLE_QUOTES and "span" in report and "overruled" in report:
                document[NULLABLE_QUOTES[pointer]], dropped = None, dropped + 1
                report = {"pointer": pointer, "confidence": None, "overruled": True, "review": True}
            reports.append(report | {"confidence": pytest.approx(report["confidence"], abs=1e-4)})
        assert after["message"]["content"] == json.dumps(document, ensure_ascii=False)
        assert after["fields"] == reports
        assert reply["usage"]["completion_tokens"] == plain["usage"]["completion_tokens"]

        options["model"] = f"{method}-drops"
        assert caller.choice(TEXT, stream=True, **options)["text"] == after["message"]["content"]
        bare = caller.chat(TEXT, structured_outputs={"field_report": False}, **options).json()
        assert bare["choices"] == [{key: after[key] for key in after if key != "fields"}]
    assert dropped


def test_a_task_that_drops_guesses_has_no_logprobs(caller):
    reply = caller.chat(TEXT, model="unfitted-drops", logprobs=True)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "logprobs")


def test_a_quote_that_the_model_wanted_or_that_was_closed_is_no_guess():
    quote = {"span": [0, 1]}
    fields = [
        {"pointer": "/wanted", **quote},
        *({"pointer": at, "overruled": True, **quote} for at in ("/cut", "/guess", "/list/0")),
    ]
    assert guessed_pointers(fields, ["/cut"], ["wanted", "cut", "guess", "list"]) == {"/guess"}
