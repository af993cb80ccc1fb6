"""/v1/decisions on real weights through the OpenAI SDK, against the manual's prompts in torch."""

import secrets
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.api.caller import user
from tests.conftest import ROOT, SMOL
from tests.gateway.decisions.questions import choice, predicate, score
from tests.test_readme import run_example
from tests.worker.engines import hub_model

TEXT = "I left my card in a taxi in Rome, and I am furious."
FEW = ["card", "card lost", "card lost while abroad", "weather"]
MANY = [*FEW, "$5 fee", "loan", "pin", "rates", "refund", "top up", "transfer", "visa", "日本"]
QUESTIONS = [
    predicate("Is the writer angry?"),
    choice(*FEW, instructions="What is it about?"),
    choice(*MANY, instructions="What is the topic?"),
    score(("calm", "no anger"), ("angry", "much anger"), instructions="What is the mood?"),
]


@cache
def _transformers():
    folder = hub_model(SMOL)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return AutoTokenizer.from_pretrained(folder), model


@torch.inference_mode()
def logprobs(text, question, lead, answers):
    """Each answer is read in a sequence of its own, after the whole prompt."""
    tokenizer, model = _transformers()
    chat = user(f"Text: {text}\n\n{question}")
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    every, found = [tokenizer.encode(prompt + lead + each) for each in answers], []
    # The lead's last token may join an answer's first, so it is scored with every answer.
    start = len(tokenizer.encode(prompt + lead)) - 1
    width = max(map(len, every))
    padded = torch.tensor([ids + [0] * (width - len(ids)) for ids in every])
    tables = model(padded, logits_to_keep=width - start + 1).logits.double().log_softmax(2)
    for ids, table in zip(every, tables, strict=True):
        onward = {each[len(ids)] for each in every if each[: len(ids)] == ids != each}
        stops = 1 - table[len(ids) - start, list(onward)].exp().sum()
        found.append(table[range(len(ids) - start), ids[start:]].sum() + stops.log())
    return torch.stack(found)


def logits(question, lead, answers, prior_weight):
    prior = logprobs("", question, lead, answers) if prior_weight else 0
    return logprobs(TEXT, question, lead, answers) - prior_weight * prior


def logs(answer):
    shares = [each.probability for each in getattr(answer, "probabilities", ())]
    shares = shares or [answer.probability, 1 - answer.probability]
    assert sum(shares) == pytest.approx(1, abs=1e-9)
    return torch.tensor(shares).log().tolist()


@pytest.mark.slow
def test_probabilities_are_those_of_the_same_prompts_in_transformers(client, model):
    reply = client.decisions.create(model=model, input=TEXT, questions=QUESTIONS)
    about = "Question: What is it about?"
    levels = "Options:\n- calm: no anger\n- angry: much anger\n\nQuestion: What is the mood?"
    wanted = [
        logits("Question: Is the writer angry?\nYes or No?", "Answer:", [" Yes", " No"], 0),
        0.3 * logits(about, "Label:", [f" {x}" for x in FEW], 0.75)
        + 0.7 * logits(f"{about}\nOptions: {', '.join(FEW)}", 'Label: "', FEW, 0.6),
        0.5 * logits("Question: What is the topic?", 'Label: "', [f'{x}"' for x in MANY], 0.75),
        logits(levels, 'Answer: "', ["calm", "angry"], 0),
    ]
    for answer, own in zip(reply.answers, wanted, strict=True):
        assert logs(answer) == pytest.approx(own.log_softmax(0).tolist(), abs=0.05)


def test_no_answer_depends_on_the_other_questions_or_on_any_order(client, model):
    def ask(questions, key=None):
        key = key or secrets.token_hex()
        return client.decisions.create(
            model=model, input=TEXT, questions=questions, prompt_cache_key=key
        )

    together = ask(QUESTIONS, key := secrets.token_hex())
    assert ask(QUESTIONS[::-1]).answers[::-1] == together.answers
    again = [ask([each], key) for each in QUESTIONS]
    assert [each.answers[0] for each in again] == together.answers
    assert together.usage.input_tokens_details.cached_tokens == 0
    assert all(each.usage.input_tokens_details.cached_tokens >= 32 for each in again)
    backwards = ask([each | {"choices": each["choices"][::-1]} for each in QUESTIONS[1:3]])
    for answer, first in zip(backwards.answers, together.answers[1:3], strict=True):
        assert (answer.choice, answer.probabilities[::-1]) == (first.choice, first.probabilities)


def test_the_example_in_the_manual_prints_what_the_manual_shows(capsys):
    run_example("docs/decisions.md")
    assert f"```text\n{capsys.readouterr().out}```" in (ROOT / "docs/decisions.md").read_text()
