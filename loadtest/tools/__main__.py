"""How often a server's tool calls are right, on the Berkeley Function Calling Leaderboard's rows.

Each row is asked greedily, as a chat with tools. If the grammar overruled any token, the same token
ids are sent to /v1/completions with no grammar. Otherwise that reply would be the same, and isn't
asked for. It is read as Hermes's tags. The server needs /tokenize, and logprobs from before masks.
"""

import argparse
import asyncio
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from random import Random
from typing import Any, TextIO

import httpx

from loadtest.client import connection
from loadtest.tools.scoring import Call, Row, calls_in_text, category, is_right

Replies = dict[tuple[str, str], dict[str, Any]]
"""A server's choice or its error, by the row's id and the condition."""

CONDITIONS = ("free", "tools")
_HINT = " Note that the provided function is in Python 3 syntax."
"""BFCL adds this sentence to every description, for every model."""
_JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


def json_schema(schema: Row) -> Row:
    """BFCL's schema with JSON Schema's names for its types."""
    converted = schema | {"type": _JSON_TYPES.get(schema["type"], schema["type"])}
    if schema["type"] == "any":
        del converted["type"]
    if "properties" in schema:
        converted["properties"] = {k: json_schema(v) for k, v in schema["properties"].items()}
    if "items" in schema:
        converted["items"] = json_schema(schema["items"])
    return converted


def chat_for(row: Row, bfcl_prompt: bool) -> dict[str, Any]:
    tools = [
        {"type": "function", "function": each | {"parameters": json_schema(each["parameters"])}}
        for each in row["function"]
    ]
    chat = {"messages": row["question"][0], "tools": tools}
    if not bfcl_prompt:
        return chat
    # BFCL shows Granite 4 each function bare, with its own types. Granite's template shows
    # `available_tools` in place of `tools`, and other templates ignore that variable.
    shown = [each | {"description": each["description"] + _HINT} for each in row["function"]]
    return chat | {"chat_template_kwargs": {"available_tools": shown}}


def interleaved(rows: Sequence[Row], limit: int | None) -> list[Row]:
    """A row of each category in turn, in a fixed random order, so any start is a fair sample."""
    groups = _by_category(rows).values()
    samples = (Random(0).sample(group, len(group))[:limit] for group in groups)
    return [row for turn in zip_longest(*samples) for row in turn if row]


def _by_category(rows: Sequence[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[category(row)].append(row)
    return groups


def read_replies(path: Path) -> Replies:
    lines = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {(line["id"], line["condition"]): line["reply"] for line in lines}


async def ask_both_ways(
    client: httpx.AsyncClient, chat: dict[str, Any], max_tokens: int
) -> dict[str, dict[str, Any]]:
    """A reply for each of the conditions."""
    sampling = {"model": chat["model"], "temperature": 0, "max_tokens": max_tokens}
    scored = {"logprobs": True, "top_logprobs": 1}
    reply = _choice(await client.post("v1/chat/completions", json=chat | sampling | scored))
    steps = (reply.pop("logprobs", None) or {}).get("content")
    if steps and all(step["bytes"] == step["top_logprobs"][0]["bytes"] for step in steps):
        text = b"".join(bytes(step["bytes"]) for step in steps).decode(errors="replace")
        return {"tools": reply, "free": {"text": text}}
    if (response := await client.post("tokenize", json=chat)).is_success:
        prompt = {"prompt": response.json()["tokens"], "skip_special_tokens": False}
        response = await client.post("v1/completions", json=prompt | sampling)
    return {"tools": reply, "free": _choice(response)}


def _choice(response: httpx.Response) -> Any:
    """A refusal of the row counts against the server. Any other failure ends the run."""
    if response.status_code in (400, 422):
        return {"error": response.text}
    return response.raise_for_status().json()["choices"][0]


async def _collect(rows: Sequence[Row], args: argparse.Namespace, saved: TextIO) -> None:
    done = read_replies(args.replies)
    pending = (row for row in rows if not _is_answered(row, done))
    async with httpx.AsyncClient(**connection(args.url)) as client:
        client.timeout = httpx.Timeout(None)
        model = (await client.get("v1/models")).raise_for_status().json()["data"][0]["id"]

        async def work() -> None:
            for row in pending:
                chat = chat_for(row, args.prompt == "bfcl") | {"model": model}
                replies = await ask_both_ways(client, chat, args.max_tokens)
                for condition, reply in replies.items():
                    line = {"id": row["id"], "condition": condition, "reply": reply}
                    print(json.dumps(line), file=saved, flush=True)

        await asyncio.gather(*(work() for _ in range(args.clients)))


def _is_answered(row: Row, replies: Replies) -> bool:
    return all((row["id"], each) in replies for each in CONDITIONS)


def calls_of(reply: dict[str, Any]) -> list[Call]:
    if "text" in reply:
        return calls_in_text(reply["text"])
    functions = (call["function"] for call in reply["message"].get("tool_calls") or ())
    return [Call(each["name"], json.loads(each["arguments"])) for each in functions]


def _verdict(row: Row, reply: dict[str, Any]) -> bool:
    return "error" not in reply and is_right(row, calls_of(reply))


def table(rows: Sequence[Row], replies: Replies) -> Iterator[str]:
    """Only rows that have both replies count."""
    yield "| Category | Rows | With tools | No grammar | Gained | Lost | Refused | Cut off |"
    yield "| --- " * 8 + "|"
    answered = [row for row in rows if _is_answered(row, replies)]
    for name, group in _by_category(answered).items():
        free, right = (
            {row["id"] for row in group if _verdict(row, replies[row["id"], condition])}
            for condition in CONDITIONS
        )
        chats = [replies[row["id"], "tools"] for row in group]
        cells = (
            *(name, len(group), f"{len(right) / len(group):.1%}", f"{len(free) / len(group):.1%}"),
            *(len(right - free), len(free - right), sum("error" in reply for reply in chats)),
            sum(reply.get("finish_reason") == "length" for reply in chats),
        )
        yield f"| {' | '.join(map(str, cells))} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.tools", description=__doc__)
    parser.add_argument("rows", type=Path, help="BFCL's rows, each with its ground_truth, as JSONL")
    parser.add_argument("url", nargs="?", help="without it, the saved replies are scored")
    parser.add_argument(
        "--replies", type=Path, required=True, help="saves each reply, and resumes from those saved"
    )
    parser.add_argument("--limit", type=int, help="the most rows of each category")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=512)
    parser.add_argument(
        "--prompt",
        choices=("openai", "bfcl"),
        default="openai",
        help="shows Granite 4 the tools as an OpenAI client's request does, or as BFCL does",
    )
    args = parser.parse_args(argv)
    rows = interleaved(list(map(json.loads, args.rows.read_text().splitlines())), args.limit)
    if args.url:
        try:
            with args.replies.open("a") as saved:
                asyncio.run(_collect(rows, args, saved))
        except httpx.HTTPError as error:
            raise SystemExit(f"error: {args.url}: {error!r}. A rerun resumes.") from error
    print("\n".join(table(rows, read_replies(args.replies))))


if __name__ == "__main__":
    main()
