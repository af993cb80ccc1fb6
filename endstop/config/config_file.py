"""`--config FILE`: flags as a YAML mapping."""

from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]

from endstop.contract.errors import StartupError


class _AsText(yaml.SafeLoader):  # type: ignore[misc]
    """Keeps scalars as text, as a flag's value is. YAML would make `off` False and `0123` 83."""


for _tag in ("bool", "int", "float", "timestamp", "value"):
    _AsText.add_constructor(f"tag:yaml.org,2002:{_tag}", _AsText.construct_scalar)


def read_config_file(path: str, json_settings: set[str]) -> dict[str, Any]:
    """Scalars are read as text, except in `json_settings`, whose values keep YAML's types."""
    try:
        data = Path(path).expanduser().read_bytes()
        text, typed = yaml.load(data, _AsText), yaml.safe_load(data)
    except OSError as error:
        raise StartupError(f"--config: can't read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The library's message quotes the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}," if mark else ""
        raise StartupError(f"--config: {path}{place} is not valid YAML.") from None
    if not isinstance(text, dict | None):
        raise StartupError(f"--config: {path} must have a `flag: value` on each line.")
    return {
        str(name): typed[name] if str(name).replace("-", "_") in json_settings else value
        for name, value in (text or {}).items()
    }
