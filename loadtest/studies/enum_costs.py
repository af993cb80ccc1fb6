"""What the `options` of an enum cost, for one client and for a bulk job's many."""

import argparse
import json
import secrets
from pathlib import Path
from random import Random
from statistics import median, quantiles

from loadtest.client import drive
from loadtest.workloads import Body

_TOPICS = ["card", "transfer", "top up", "other"]


def _body(text: str, members: list[str], salt: str, is_scored: bool) -> Body:
    properties = {"intent": {"enum": members}, "is_urgent": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    options = {"json": schema, "field_report": True, "max_enum_options": 256 * is_scored}
    messages = [{"role": "user", "content": text}]
    return {
        "messages": messages,
        "temperature": 0,
        "cache_salt": salt,
        "structured_outputs": options,
    }


def main(argv: list[str] | None = None) -> None:
    prog = "python -m loadtest.studies.enum_costs"
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("url")
    parser.add_argument("rows", type=Path, help="JSON Lines, each with a `text` and an `answer`")
    parser.add_argument("--members", nargs="*", type=int, default=[4, 16, 77])
    parser.add_argument("--clients", nargs="*", type=int, default=[1, 16])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    rows = [json.loads(line) for line in args.rows.read_text().splitlines()]
    random, labels = Random(0), sorted({row["answer"] for row in rows})
    # The arms share no cache. Within an arm, rows share their notes on the schema, as a job's do.
    salts = {is_scored: secrets.token_hex(8) for is_scored in (False, True)}

    def seconds(members: list[str], clients: int) -> tuple[float, float]:
        texts, found = [row["text"] for row in random.sample(rows, clients)], {}
        for is_scored in random.sample(list(salts), 2):
            bodies = [_body(text, members, salts[is_scored], is_scored) for text in texts]
            found[is_scored] = drive(args.url, bodies, clients, stream=False).seconds / clients
        return found[False], found[True]

    print("| Members | Clients | ms a row without | With | Ratio (quartiles) |")
    print("| --- | --- | --- | --- | --- |")
    for count in args.members:
        members = _TOPICS if count == len(_TOPICS) else sorted(Random(0).sample(labels, count))
        seconds(members, 1)
        for clients in args.clients:
            runs = [seconds(members, clients) for _ in range(max(args.rounds, 12 // clients))]
            without, scored = (1000 * median(arm) for arm in zip(*runs, strict=True))
            low, middle, high = quantiles(second / first for first, second in runs)
            cells = f"{without:.0f} | {scored:.0f} | {middle:.2f} ({low:.2f}-{high:.2f})"
            print(f"| {count} | {clients} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
