"""The report of `endstop check`, for a person to read."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

Report = dict[str, Any]


def as_text(report: Report) -> str:
    parts = (_summary, _warnings, _examples, _keywords, _shortest)
    sections = ("\n".join(map(_printable, part(report))) for part in parts)
    return "\n\n".join(filter(None, sections))


def warnings_as_text(report: Report) -> str:
    return "\n".join(map(_printable, _warnings(report)))


def _summary(report: Report) -> Iterator[str]:
    counts = Counter(row["enforced_by"] for row in report["keywords"])
    if counts["check"]:
        yield (
            f"The grammar enforces {_count(counts['grammar'], 'keyword')}, and leaves "
            f"{counts['check']} to the final check:"
        )
        yield from (f"  {r['pointer']}" for r in report["keywords"] if r["enforced_by"] == "check")
        yield "A stream is held until its reply passes, and a reply that fails is retried."
    elif counts["grammar"]:
        yield f"The grammar enforces the whole schema ({_count(counts['grammar'], 'keyword')})."
    elif counts:
        yield "The schema has only annotations, so it allows any JSON value."
    else:
        yield "The grammar enforces the whole constraint."
    yield f"Backend: {report['backend']}"


def _warnings(report: Report) -> Iterator[str]:
    places = defaultdict(list)
    for warning in report["warnings"]:
        places[warning["message"]].append(f"#{warning['pointer']}")
    for message, pointers in places.items():
        yield f"Warning: {message}"
        yield from (f"  {pointer}" for pointer in pointers)


def _examples(report: Report) -> Iterator[str]:
    for each in report.get("examples", ()):
        if each["writable"]:
            yield f"{each['file']} can be written."
        else:
            yield f"{each['file']}:{each['line']}:{each['column']} can't be written."
            yield f"  {each['reason']}"


def _keywords(report: Report) -> Iterator[str]:
    rows = [(_printable(row["pointer"]), row["enforced_by"]) for row in report["keywords"]]
    rows = [("Keyword", "Enforced by"), *rows] if rows else []
    width = max((len(pointer) for pointer, _ in rows), default=0)
    yield from (f"{pointer:{width}}  {how}" for pointer, how in rows)


def _shortest(report: Report) -> Iterator[str]:
    if report["shortest_document"] is None:
        yield "No shortest document is known, so a reply can't be closed."
    else:
        yield f"Shortest known document ({_count(report['shortest_tokens'], 'token')}):"
        yield from report["shortest_document"].split("\n")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _printable(line: str) -> str:
    """A schema's own text may hold control characters, which mustn't reach a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
