"""A model's files, from a folder or the Hugging Face hub, fetching only what is needed."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, snapshot_download
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from endstop.contract.errors import StartupError, Unservable
from endstop.worker.model.config import read_json
from endstop.worker.options import LoadFormat
from endstop.worker.weights.layouts import LAYOUTS, FileLayout, find_layout

log = logging.getLogger("endstop")

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "hf_quant_config.json",
    "quant*_config.json",
    "model.safetensors.index.json",
    "params.json",
    "consolidated.safetensors.index.json",
    "tekken*.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.model.v*",
    "*.tiktoken",
    "chat_template.*",
    "additional_chat_templates/*",
]


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    commit: str | None = None
    """The commit on the hub, or None for a local folder."""
    download_dir: str | None = None
    """Where the hub's files are kept. None is the hub's own cache."""

    def has(self, file: str) -> bool:
        return (self.folder / file).exists()

    def read_json(self, file: str) -> dict[str, Any]:
        """Returns an empty dictionary if there is no such file."""
        return read_json(self.folder / file)

    def fetch(self, patterns: list[str]) -> None:
        _download(self.name, self.commit, patterns, self.download_dir)

    def fetch_weights(self, load_format: LoadFormat = "auto") -> None:
        """Fetches the first of the load format's file layouts that the repository has."""
        for layout in LAYOUTS[load_format]:
            if self._must_fetch(layout):
                log.info("Downloading the weights of %s (%s)", self.name, layout.single_file)
                self.fetch(layout.shards(self.folder) or [layout.pattern])
            if layout.is_in(self.folder):
                break
        find_layout(self.folder, load_format, self.name)

    def tensors_to_fetch(self, load_format: LoadFormat) -> tuple[FileLayout, list[str]] | None:
        """Returns the layout that `fetch_weights` would fetch, and its tensors' names.

        Returns None if there is nothing to fetch, or if the hub doesn't give the names. In that
        case the download reports any error.
        """
        for layout in LAYOUTS[load_format]:
            if not self._must_fetch(layout):
                break
            if index := layout.index(self.folder):
                return layout, list(index)
            try:
                header = HfApi().parse_safetensors_file_metadata(
                    self.name, layout.single_file, revision=self.commit
                )
            except errors.RemoteEntryNotFoundError:
                continue
            except Exception as error:
                log.debug("Can't read the header of %s: %s", layout.single_file, first_line(error))
                break
            return layout, list(header.tensors)
        return None

    def _must_fetch(self, layout: FileLayout) -> bool:
        files = layout.shards(self.folder) or [layout.single_file]
        return bool(self.commit) and not all(map(self.has, files))


def find_checkpoint(
    name: str, revision: str | None, with_code: bool, download_dir: str | None = None
) -> Checkpoint:
    """Fetches the config and the tokenizer, but no weights."""
    path = Path(name).expanduser()
    if path.is_dir():
        return Checkpoint(name, path)
    if name.lower().endswith(".gguf"):
        raise Unservable(f"{name} is a GGUF file, and Endstop reads safetensors")
    if path.exists() or name.startswith((".", "/", "~")):
        raise StartupError(f"{name} is not a folder.")
    patterns = _SMALL_FILES + (["*.py"] if with_code else [])
    with disable_progress_bars():
        folder = _download(name, revision, patterns, download_dir)
    return Checkpoint(name, folder, folder.name, download_dir)


def _download(
    name: str, revision: str | None, patterns: list[str], download_dir: str | None
) -> Path:
    """Falls back on the hub cache if the hub can't be reached."""
    cache = Path(download_dir).expanduser() if download_dir else None
    try:
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=patterns, cache_dir=cache)
        )
    except errors.GatedRepoError:
        problem = (
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run "
            "`hf auth login` or set HF_TOKEN."
        )
    except errors.RevisionNotFoundError:
        problem = f"{name} has no revision {revision!r}."
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = (
            f"{name} is neither a folder nor a model on the Hugging Face hub. Check the spelling; "
            "a private model needs HF_TOKEN."
        )
    except errors.LocalEntryNotFoundError as error:
        # Another program may have cached fewer of the small files, and they may be enough.
        if (partial := getattr(error, "snapshot_path", None)) and patterns[0] == _SMALL_FILES[0]:
            return Path(partial)
        problem = (
            f"{name} is not a folder or wholly in the hub cache, and the download failed: "
            f"{first_line(error.__cause__ or error)}"
        )
    except Exception as error:
        problem = f"Can't download {name}: {first_line(error)}"
    raise StartupError(problem)


def first_line(error: BaseException) -> str:
    """Other libraries' error messages can be paragraphs long."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
