"""What quotes from a long source cost, and what every label's probability does."""

import argparse
import secrets
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from random import Random
from statistics import quantiles

import httpx

from loadtest.client import connection, drive
from loadtest.texts import CASES
from loadtest.workloads import Body, asking_for, with_quotes

_LABELS = [
    "billing",
    "late delivery",
    "damaged item",
    "praise",
    "account",
    "meeting",
    "spam",
    "other",
]


def _passage(url: str, tokens: int) -> str:
    with httpx.Client(**connection(url)) as client:
        ids = client.post("tokenize", json={"prompt": "".join(topics.values())[: 8 * tokens]})
        body = {"tokens": ids.raise_for_status().json()["tokens"][:tokens]}
        return str(client.post("detokenize", json=body).json()["prompt"])


def _compare(name: str, rounds: int, ratio: Callable[[], float]) -> None:
    low, middle, high = quantiles([ratio() for _ in range(rounds + 1)][1:])
    print(f"| {name} | {middle:.2f} ({low:.2f}-{high:.2f}) |", flush=True)


def main(argv: list[str] | None = None) -> None:
    prog = "python -m loadtest.studies.value_costs"
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--source-tokens", type=int, default=8000)
    parser.add_argument("--clients", nargs="*", type=int, default=[1, 16])
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args(argv)
    random, passage = Random(0), _passage(args.url, args.source_tokens)

    def runs(*arms: list[Body]) -> list[tuple[float, float]]:
        """Each arm's seconds and tokens a second. Arms are shuffled, and share no cache."""
        found = {}
        for at in random.sample(range(len(arms)), len(arms)):
            salt = {"cache_salt": secrets.token_hex(8)}
            run = drive(args.url, [body | salt for body in arms[at]], len(arms[at]), stream=False)
            found[at] = run.seconds, run.tokens_per_second
        return [found[at] for at in range(len(arms))]

    def quotes(clients: int) -> float:
        """The source isn't in the prompt, since reading it would hide what quotes cost."""
        plain, quoted = [], []
        for case in (random.choice(CASES)(random) for _ in range(clients)):
            plain.append(body := asking_for(case))
            options = {"json": with_quotes(case.schema), "source": f"{case.text}\n{passage}"}
            quoted.append(body | {"response_format": None, "structured_outputs": options})
        (_, free), (_, held) = runs(plain, quoted)
        return held / free

    def labels() -> float:
        text = f"Which of {', '.join(_LABELS)} is this about? {random.choice(CASES)(random).text}"
        body = {"messages": [{"role": "user", "content": text}], "temperature": 0}
        arms = ({"choice": _LABELS, "field_report": wanted} for wanted in (False, True))
        (greedy, _), (scored, _) = runs(*([body | {"structured_outputs": arm}] for arm in arms))
        return scored / greedy

    print("| Measure | Median (quartiles) |\n| --- | --- |")
    for clients in args.clients:
        name = f"Quoted over plain tokens/s, {clients} at once"
        _compare(name, max(args.rounds, 40 // clients), partial(quotes, clients))
    _compare("8 labels' probabilities over one greedy reply, in time", 3 * args.rounds, labels)


if __name__ == "__main__":
    main()
