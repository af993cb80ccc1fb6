"""A prompt's template, in which `{column}` stands for a cell and `{{ }}` for braces."""

import re
from collections.abc import Callable

PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def columns_in(template: str) -> list[str]:
    return list(dict.fromkeys(filter(None, PLACEHOLDER.findall(template))))


def render(template: str, cell: Callable[[str], str]) -> str:
    """Substitutes all cells at once, so that braces inside a cell stay as they are."""
    return PLACEHOLDER.sub(lambda found: cell(found[1]) if found[1] else found[0][0], template)
