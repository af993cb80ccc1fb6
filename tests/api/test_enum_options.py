"""The `options` of an enum's value, on real servers, against transformers."""

import json
import math
import re
from itertools import accumulate

import httpx
import pytest
import torch
from transformers import AutoTokenizer

from endstop.gateway.generate.json_values import located_values
from endstop.grammar_cache.decode.token_bytes import read_vocabulary
from tests.api.caller import CLOSING, Caller, record, user
from tests.conftest import SMOL
from tests.gateway.wire import events, refusal
from tests.models import tiny_model
from tests.servers import serve
from tests.tasks import save_task
from tests.worker.engines import hub_model
from tests.worker.peft_adapters import Reference, load_base

MOODS = ["bad", "bad luck", "good", "good (mostly)", "$5", "", "非常好"]
MIXED = ["yes", 1, 10, True, None]
SCHEMA = record(
    mood={"enum": MOODS},
    n={"type": "integer", "minimum": 0, "maximum": 9},
    inner=record(tags={"type": "array", "items": {"enum": MIXED}, "minItems": 2, "maxItems": 2}),
)
MEMBERS = {"/mood": MOODS, "/inner/tags/0": MIXED, "/inner/tags/1": MIXED}
NULLABLE = record(first={"const": 1}, mood={"enum": ["good", "bad", None]})
REVIEW = "As JSON, is this good or bad? The kettle broke on the first day."
CONTEXT = 1024
_FOLLOWS = re.compile(rb'[ \t\r\n]*([,}\]][][ \t\r\n,"{}]*)?')


class Scorer:
    """A member's probability by transformers: that of its usual tokens, and of any that ends it."""

    def __init__(self, folder, table):
        self.tokenizer, self._table = AutoTokenizer.from_pretrained(folder), table
        self._eos = self.tokenizer.eos_token_id
        self._pieces = read_vocabulary(self.tokenizer, frozenset({self._eos})).tokens
        self.ids = {piece: token for token, piece in enumerate(self._pieces)}
        self.no_twins = {t: -100 for t, piece in enumerate(self._pieces) if self.ids[piece] != t}
        """A bias against each token whose bytes another has too, so that bytes name a token."""

    def expected(self, tokens, lead, members):
        """`lead` is the text between the tokens and the value."""
        texts = [json.dumps(each, ensure_ascii=False) for each in members]
        shares = [self._probability(tokens, lead + text) for text in texts]
        keys = [each if isinstance(each, str) else json.dumps(each) for each in members]
        return {key: math.log(share / sum(shares)) for key, share in zip(keys, shares, strict=True)}

    def before(self, tokens, offset):
        """The tokens that end by a byte offset in their text, and the text that is left."""
        ends = list(accumulate(len(self._pieces[token]) for token in tokens))
        count = sum(end <= offset for end in ends)
        return tokens[:count], self.text(tokens[count:])[: offset - ends[count - 1]]

    def text(self, tokens):
        return b"".join(self._pieces[token] for token in tokens)

    def _probability(self, context, text):
        data, starts = text.encode(), {self._encode(text.removesuffix('"'))}
        for follower in ("", ",", "}", "]") if text.endswith('"') else ():
            tokens = self._encode(text + follower)
            starts.add(tuple(self.before(tokens, len(data) - 1)[0]))
        total = 0.0
        for tokens in starts:
            rest = data[len(self.text(tokens)) :]
            ends = [
                token
                for token, piece in enumerate(self._pieces)
                if piece and piece.startswith(rest) and _FOLLOWS.fullmatch(piece, len(rest))
            ]
            table = self._table([*context, *tokens])[len(context) - 1 :].double()
            last = table[-1, ends + [self._eos] * (not rest)].logsumexp(0)
            total += math.exp(table[range(len(tokens)), list(tokens)].sum() + last)
        return total

    def _encode(self, text):
        # Without a token before it, SentencePiece would put a space before the text.
        mark = self.tokenizer.eos_token
        return tuple(self.tokenizer.encode(mark + text, add_special_tokens=False)[1:])


def logs(field):
    assert sum(field["options"].values()) == pytest.approx(1)
    return {key: math.log(share) for key, share in field["options"].items()}


def reported(schema, **options):
    return {"structured_outputs": {"json": schema, "field_report": True, **options}}


def choices_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"]


def check(scorer, prompt, choice, members, tolerance=1e-3):
    """Scores each member after the reply's own tokens, which its logprobs give as bytes."""
    pieces = [bytes(each["bytes"]) for each in choice["logprobs"]["content"]]
    tokens = [*prompt, *map(scorer.ids.__getitem__, pieces)]
    message = choice["message"]
    calls = message.get("tool_calls")
    document = (calls[0]["function"]["arguments"] if calls else message["content"]).encode()
    offset = (text := scorer.text(tokens)).rindex(document)
    starts = {pointer: offset + start for pointer, start, _ in located_values(document)}
    fields = {each["pointer"]: each for each in choice["fields"] if "options" in each}
    assert fields.keys() == members.keys()
    for pointer, field in fields.items():
        separator = len(text[: starts[pointer]].rstrip()) - bool(pointer)
        context, _ = scorer.before(tokens, separator)
        lead = text[len(scorer.text(context)) : starts[pointer]].decode()
        expected = scorer.expected(context, lead, members[pointer])
        assert logs(field) == pytest.approx(expected, abs=tolerance)
        assert list(field["options"]) == list(expected)


@pytest.mark.slow
@pytest.mark.parametrize("gap", [" ?", "()"])
def test_each_member_s_probability_is_that_of_transformers(caller, gap):
    """A string's start is ` "` or `":"`, and null's is ` null` or `null`."""
    model = load_base(hub_model(SMOL))
    scorer = Scorer(
        hub_model(SMOL),
        torch.inference_mode()(lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(1)),
    )
    members = ["bad", "bad luck", "good (mostly)", "$5", 1, None]
    fields = reported(record(mood={"enum": members}), whitespace_pattern=gap, show_schema=False)
    [choice] = choices_of(caller.chat(REVIEW, logprobs=True, **fields))
    prompt = scorer.tokenizer.apply_chat_template(user(REVIEW), add_generation_prompt=True)
    check(scorer, prompt["input_ids"], choice, {"/mood": members}, tolerance=0.05)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("enums")
    outputs = {"json": NULLABLE, "disable_any_whitespace": True}
    save_task(tiny_model(), folder / "tuned", {}, prompt="{text}", structured_outputs=outputs)
    return folder


@pytest.fixture(scope="module")
def exact(folder):
    """A server in float32, whose tokenizer is like SentencePiece's, and whose model may reason."""
    flags = ("--cpu-threads", 1, "--cpu-kernels", "off", "--dtype", "float32")
    flags += ("--max-model-len", CONTEXT, "--reasoning-parser", "think", "--task")
    flags += (
        f"task={folder / 'tuned'}",
        "--enable-lora",
        "--lora-modules",
        f"lora={folder / 'tuned'}",
    )
    with serve(tiny_model(), *flags) as server, httpx.Client(base_url=server.url) as http:
        yield Caller(http)


@pytest.fixture(scope="module")
def scorers(folder):
    reference = Reference(load_base(tiny_model()), {"lora": folder / "tuned"})
    return {
        name: Scorer(tiny_model(), lambda tokens, name=name: reference.table(name, tokens))
        for name in (None, "lora")
    }


def asked(exact, scorer, members, messages=None, **fields):
    chat = {"messages": messages or user("Hi")} | fields
    body = {"logprobs": True, "logit_bias": scorer.no_twins, "max_tokens": 300}
    choices = choices_of(exact.chat("", **body | chat))
    known = {
        name: chat[name] for name in ("messages", "tools", "continue_final_message") if name in chat
    }
    prompt = exact.http.post("/tokenize", json=known).json()["tokens"]
    for choice in choices:
        check(scorer, prompt, choice, members)
    return choices


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"n": 3, "temperature": 1, "seed": 0},
        {"n": 2, "use_beam_search": True},
        {"model": "lora", "cache_salt": "own"},
        {"max_tokens": 64},
    ],
    ids=["greedy", "several", "beams", "adapter", "closed"],
)
def test_nested_values_of_any_type_are_scored_after_the_reply_s_own_tokens(exact, scorers, fields):
    fields = fields | reported(SCHEMA, show_schema=False, **CLOSING)
    choices = asked(exact, scorers[fields.get("model")], MEMBERS, **fields)
    assert len(choices) == fields.get("n", 1)


def test_a_root_enum_is_scored_from_the_answer_s_start(exact, scorers):
    asked(exact, scorers[None], {"": MIXED}, **reported({"enum": MIXED}, show_schema=False))


def test_the_reasoning_is_read_too(exact, scorers):
    [opening] = exact.tokens("\n<")[-1:]
    fields = reported(SCHEMA, show_schema=False) | {"thinking_token_budget": 5}
    bias = scorers[None].no_twins | {opening: 100}
    [choice] = asked(exact, scorers[None], MEMBERS, logit_bias=bias, **fields)
    assert choice["message"]["reasoning"]


@pytest.mark.parametrize("begun", ['So: {"mood": "', 'So: {"mood": "good", "n"'])
def test_a_continued_message_s_values_are_scored_too(exact, scorers, begun):
    messages = [*user("Hi"), {"role": "assistant", "content": begun}]
    fields = reported(SCHEMA, show_schema=False) | {"continue_final_message": True, "echo": True}
    asked(exact, scorers[None], MEMBERS, messages, **fields)


def test_a_call_s_arguments_are_scored(exact, scorers):
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    options = {"field_report": True, "show_schema": False}
    asked(exact, scorers[None], MEMBERS, structured_outputs=options, **fields)


def test_values_far_apart_are_scored_and_those_of_a_cut_reply(exact, scorers):
    long = {"const": "\x7f" * 520}
    schema = record(a={"enum": MIXED}, long=long, b={"enum": MIXED}, end=long)
    fields = reported(schema, show_schema=False) | {"max_tokens": 650}
    [choice] = asked(exact, scorers[None], {"/a": MIXED, "/b": MIXED}, **fields)
    assert choice["finish_reason"] == "length"


def test_a_stream_and_a_completion_have_them_and_nothing_else_changes(exact):
    fields = {"n": 2, "temperature": 1, "seed": 1, "max_tokens": 300}
    whole = exact.chat("Hi", **fields, **reported(SCHEMA)).json()
    chunks = events(exact.chat("Hi", stream=True, **fields, **reported(SCHEMA)))
    last = {each["index"]: each for chunk in chunks for each in chunk["choices"]}
    bare = exact.chat("Hi", **fields, **reported(SCHEMA, max_enum_options=0)).json()
    assert bare["usage"]["completion_tokens"] == whole["usage"]["completion_tokens"]
    for choice, without in zip(whole["choices"], bare["choices"], strict=True):
        streamed = last[choice["index"]]["fields"]
        assert logs(streamed[0]) == pytest.approx(logs(choice["fields"][0]), abs=1e-3)
        assert not any("options" in each for each in without["fields"])
        confidences = [each["confidence"] for each in without["fields"]]
        assert [each["confidence"] for each in choice["fields"]] == pytest.approx(
            confidences, abs=1e-4
        )
    body = {"prompt": ["a", "b"], **reported({"enum": MIXED})}
    first, second = (
        c["fields"][0] for c in choices_of(exact.http.post("/v1/completions", json=body))
    )
    assert logs(first).keys() == logs(second).keys() and logs(first) != logs(second)


def test_a_member_that_would_pass_the_context_s_end_leaves_the_reply_without_options(exact):
    schema = record(a={"enum": ["a", "\x7f" * CONTEXT]}, b={"enum": ["a", "b"]})
    fields = reported(schema, show_schema=False) | {"logit_bias": {exact.tokens("\na")[-1]: 100}}
    [choice] = choices_of(exact.chat("Hi", **fields))
    assert ["options" in each for each in choice["fields"]] == [False, True]


def test_the_members_of_one_choice_are_bounded_in_bytes(tiny):
    members = [f"{' the' * 2000}{end}" for end in "ab"] + ["x"]
    schema = {"type": "array", "items": {"enum": members}, "minItems": 5, "maxItems": 5}
    fields = reported(schema, show_schema=False) | {"logit_bias": tiny.favouring("x")}
    [choice] = choices_of(tiny.chat("Hi", **fields))
    assert ["options" in each for each in choice["fields"]] == [True] * 4 + [False]


def test_a_value_after_a_long_gap_has_no_options(tiny):
    fields = reported(
        {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 1, "maxItems": 1},
        whitespace_pattern=" {300}",
    )
    [field] = choices_of(tiny.chat("Hi", max_tokens=700, **fields))[0]["fields"]
    assert field.keys() - {"overruled"} == {"pointer", "confidence"}


def test_for_a_task_leaving_a_key_out_counts_as_null(exact):
    def mood(seed, model, **options):
        body = {
            "model": model,
            "temperature": 1,
            "seed": seed,
            "structured_outputs": options | {"strict_property_order": True},
        }
        [choice] = choices_of(exact.chat("Hi", thinking_token_budget=0, **body))
        return next(each for each in choice["fields"] if each["pointer"] == "/mood")

    schema = NULLABLE | {"required": ["first"]}
    options = {"json": schema, "disable_any_whitespace": True, "field_report": True}
    seed = next(seed for seed in range(20) if mood(seed, "task").get("options"))
    fitted, plain = mood(seed, "task"), mood(seed, "lora", **options)
    written = fitted["confidence"] / plain["confidence"]
    expected = {key: written * share for key, share in plain["options"].items()}
    expected["null"] += 1 - written
    assert written < 0.99
    assert fitted["options"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "scored"),
    [
        ({}, [True, False]),
        ({"field_report": True}, [True, True]),
        ({"max_enum_options": 9}, [True, True]),
    ],
)
def test_a_task_scores_a_large_enum_only_if_it_is_asked_to(exact, options, scored):
    schema = record(small={"enum": [*range(8)]}, large={"enum": [*range(9)]})
    [choice] = choices_of(
        exact.chat("Hi", model="task", structured_outputs=options | {"json": schema})
    )
    assert ["options" in each for each in choice["fields"]] == scored


def test_options_need_a_report(tiny):
    response = tiny.chat("Hi", structured_outputs={"json": SCHEMA, "max_enum_options": 4})
    assert refusal(response)["param"] == "structured_outputs.max_enum_options"
