"""How often an OpenAI-compatible server returns a valid document for real schemas.

    python -m loadtest.validity SCHEMAS.jsonl --url http://127.0.0.1:8000/v1 --sample 60

Each line of the file is an object with a `schema`. Replies are judged by the `jsonschema`
library alone, with none of Endstop's code.
"""

import argparse
import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, NoReturn

import httpx
import jsonschema
import referencing

PROMPT = "Write a short, realistic example as JSON."


class Outcome(StrEnum):
    VALID = "valid"
    CLOSED_EARLY = "valid, closed early"
    CUT_OFF = "cut off"
    REFUSED = "refused"
    INVALID = "invalid as a success"
    FAILED = "server error or timeout"
    UNJUDGED = "the validator can't read the schema"


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    detail: str = ""


def judge(schema: Any, choice: dict[str, Any]) -> Result:
    closed_early = choice.get("closed_early", False)
    kind = jsonschema.validators.validator_for(schema)
    # An empty registry, so that no $ref is fetched.
    validator = kind(schema, registry=referencing.Registry(), format_checker=kind.FORMAT_CHECKER)
    try:
        validator.validate(json.loads(choice["message"]["content"] or "", parse_constant=_not_json))
    except (ValueError, jsonschema.ValidationError) as error:
        if choice["finish_reason"] == "length" and not closed_early:
            return Result(Outcome.CUT_OFF)
        return Result(Outcome.INVALID, str(error).splitlines()[0])
    except Exception as error:  # Such as a pattern that Python's `re` can't compile.
        return Result(Outcome.UNJUDGED, repr(error))
    return Result(Outcome.CLOSED_EARLY if closed_early else Outcome.VALID)


def attempt(client: httpx.Client, request: dict[str, Any], schema: Any) -> Result:
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    try:
        response = client.post(
            "chat/completions", json=request | {"response_format": response_format}
        )
    except httpx.TransportError as error:
        return Result(Outcome.FAILED, repr(error))
    if response.is_success:
        return judge(schema, response.json()["choices"][0])
    outcome = Outcome.REFUSED if response.status_code in (400, 422) else Outcome.FAILED
    return Result(outcome, f"{response.status_code} {response.text}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("schemas", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--sample", type=int, default=60, help="how many schemas to try")
    parser.add_argument("--seed", type=int, default=0, help="for the sample and the replies")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, help="the server's default if omitted")
    parser.add_argument("--concurrency", type=int, default=8)
    args = parser.parse_args()

    lines = enumerate(args.schemas.read_bytes().splitlines(), 1)
    schemas = [(number, json.loads(line)["schema"]) for number, line in lines if line.strip()]
    sample = random.Random(args.seed).sample(schemas, min(args.sample, len(schemas)))
    counts: Counter[Outcome] = Counter()
    with (
        httpx.Client(base_url=args.url, timeout=600) as client,
        ThreadPoolExecutor(args.concurrency) as pool,
    ):
        request = {
            "model": client.get("models").raise_for_status().json()["data"][0]["id"],
            "messages": [{"role": "user", "content": PROMPT}],
            "max_tokens": args.max_tokens,
            "temperature": args.temperature,
            "seed": args.seed,
        }
        results = pool.map(lambda entry: attempt(client, request, entry[1]), sample)
        for (number, _), result in zip(sample, results, strict=True):
            counts[result.outcome] += 1
            print(f"line {number}: {result.outcome} {result.detail[:300]}".rstrip(), flush=True)
    print(f"\n{len(sample)} schemas, {args.max_tokens} tokens")
    for outcome in Outcome:
        print(f"{counts[outcome]:5} {counts[outcome] / len(sample):7.1%}  {outcome}")


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


if __name__ == "__main__":
    main()
