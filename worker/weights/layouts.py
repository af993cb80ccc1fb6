"""Which of a folder's files hold the weights. A repository may have them in several layouts.

The downloader uses this module too, so it must not import torch.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from endstop.contract.errors import StartupError
from endstop.worker.options import LoadFormat


@dataclass(frozen=True)
class FileLayout:
    single_file: str
    pattern: str
    """A glob for the weight files, which is used if there is no index."""

    def files(self, folder: Path) -> list[Path]:
        """Return the weight files. A shard that the index lists may not exist."""
        return [folder / name for name in self.shards(folder)] or sorted(folder.glob(self.pattern))

    def is_in(self, folder: Path) -> bool:
        return any(path.exists() for path in self.files(folder))

    def index(self, folder: Path) -> dict[str, str]:
        """Map each tensor to its shard. The result is empty if there is no index."""
        path = folder / f"{self.single_file}.index.json"
        try:
            shards = json.loads(path.read_bytes())["weight_map"] if path.exists() else {}
            return {tensor: str(shard) for tensor, shard in shards.items()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise StartupError(f"Can't read {path}: {error!r}") from None

    def shards(self, folder: Path) -> list[str]:
        return sorted(set(self.index(folder).values()))


TRANSFORMERS = FileLayout("model.safetensors", "model.safetensors")
MISTRAL = FileLayout("consolidated.safetensors", "consolidated*.safetensors")

LAYOUTS: dict[LoadFormat, tuple[FileLayout, ...]] = {
    "auto": (TRANSFORMERS, MISTRAL),
    "safetensors": (TRANSFORMERS, MISTRAL),
    "hf": (TRANSFORMERS,),
    "mistral": (MISTRAL,),
    "gguf": (),
    "dummy": (),
}
"""The layouts that each --load-format accepts in a folder, in order of preference."""


def find_layout(folder: Path, load_format: LoadFormat, name: str) -> FileLayout | None:
    """Return None for random weights. `name` names the model in the error for a missing file."""
    if load_format == "gguf":
        raise StartupError(f"--load-format gguf needs a GGUF file, or REPO:TYPE, and not {name}.")
    if not (layouts := LAYOUTS[load_format]):
        return None
    layout = next((each for each in layouts if each.is_in(folder)), layouts[0])
    files = layout.files(folder) or [folder / layout.single_file]
    if missing := [path.name for path in files if not path.exists()]:
        asked = "" if load_format == "auto" else f" for --load-format {load_format}"
        raise StartupError(
            f"{name} has no {missing[0]}{asked}. Weights must be safetensors, "
            "with every shard present."
        )
    return layout


def gguf_parts(name: str) -> list[str]:
    """Name all the parts of a split GGUF file, given any of them. Another file is its only part."""
    if not (split := re.fullmatch(r"(.*)-\d{5}(-of-(?!0{5})(\d{5})\.gguf)", name)):
        return [name]
    return [f"{split[1]}-{number + 1:05}{split[2]}" for number in range(int(split[3]))]
