"""Which of a repository's GGUF files a tag names, as Q4_K_M does in REPO:Q4_K_M."""

import re
from collections.abc import Iterable

from endstop.contract.errors import StartupError
from endstop.worker.weights.layouts import gguf_parts

_MOST_LISTED = 40


def gguf_models(files: Iterable[str]) -> list[str]:
    """Returns the GGUF files that aren't vision projectors. A split file is its first part."""
    found = (file for file in files if file.lower().endswith(".gguf"))
    return sorted({gguf_parts(file)[0] for file in found if "mmproj" not in file.lower()})


def choose_file(repository: str, tag: str, files: list[str], where: str = "") -> str:
    """`tag` is a word of one file's name, in either case, or the whole name."""
    if tag in files:
        return gguf_parts(tag)[0]
    models, word = gguf_models(files), rf"(?i)(^|[-._/]){re.escape(tag)}([-./]|$)"
    matches = [file for file in models if re.search(word, file)]
    if len(matches) > 1:
        raise StartupError(
            f"{repository} has several GGUF files for {tag}: {_listed(matches)}. "
            f"Name one, as in {repository}:{matches[0]}"
        )
    if not matches:
        others = f"It has {_listed(models)}." if models else "It has no GGUF model at all."
        raise StartupError(f"{repository} has no GGUF file for {tag}{where}. {others}")
    return matches[0]


def refuse_untagged(repository: str, files: list[str]) -> None:
    """Raises if the repository's only weights are GGUF files."""
    if (models := gguf_models(files)) and not any(file.endswith(".safetensors") for file in files):
        raise StartupError(
            f"{repository} holds GGUF files: {_listed(models)}. Name one by its type or in full, "
            f"as in {repository}:{models[0]}"
        )


def _listed(files: list[str]) -> str:
    others = len(files) - _MOST_LISTED
    return ", ".join(files[:_MOST_LISTED]) + (f" and {others} more" if others > 0 else "")
