"""A model's files, from this machine or the Hugging Face hub, fetching only what is needed."""

import logging
import os
from dataclasses import dataclass, field
from functools import cached_property
from glob import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import HfApi, errors, snapshot_download
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from endstop.checkpoint.gguf.names import choose_file, refuse_untagged
from endstop.contract.errors import StartupError
from endstop.worker.model.configs.reading import read_json
from endstop.worker.options import LoadFormat
from endstop.worker.weights.layouts import LAYOUTS, FileLayout, find_layout, gguf_parts

if TYPE_CHECKING:
    from endstop.worker.weights.gguf.header import GgufHeader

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
    "preprocessor_config.json",
    "processor_config.json",
    "additional_chat_templates/*",
]
# Every repository has this small file, and fetching it makes the cache record the revision.
_ANY_FILE = [".gitattributes"]
# With one of these, a repository is of use even if its weights are GGUF, so it isn't listed.
_USABLE_ALONE = ("tokenizer_config.json", "tokenizer.json", "tekken.json", "adapter_config.json")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    commit: str | None = None
    """The commit on the hub, or None for a local folder."""
    download_dir: str | None = None
    """Where the hub's files are kept. None is the hub's own cache."""

    @property
    def path(self) -> Path:
        """What the worker loads."""
        return self.folder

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

    def weight_files(self, load_format: LoadFormat) -> list[Path]:
        """Returns the files that the worker would load, or [] if they aren't all here yet."""
        files = (layout.files(self.folder) for layout in LAYOUTS[load_format])
        return next((paths for paths in files if paths and all(map(Path.exists, paths))), [])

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


@dataclass(frozen=True)
class GgufCheckpoint(Checkpoint):
    """A GGUF file holds all of a model, so the other files in its folder are never read."""

    file: str = field(kw_only=True)
    """The file's name in the folder. For a split file, this is the first part."""

    @property
    def path(self) -> Path:
        return self.folder / self.file

    @cached_property
    def header(self) -> "GgufHeader":
        from endstop.checkpoint.gguf.remote import remote_header
        from endstop.worker.weights.gguf.header import GgufHeader, read_header

        if not self.commit or self.weight_files("gguf"):
            return read_header(self.path)
        parts = (remote_header(self._repository, self.commit, each) for each in self._parts)
        try:
            return GgufHeader.of_parts(list(parts))
        except StartupError:
            raise
        except Exception as error:
            raise StartupError(f"Can't download {self.name}: {first_line(error)}") from None

    def has(self, file: str) -> bool:
        return False

    def read_json(self, file: str) -> dict[str, Any]:
        return self._generation_config if file == "generation_config.json" else {}

    def fetch_weights(self, load_format: LoadFormat = "auto") -> None:
        if self.commit and load_format != "dummy" and not self.weight_files(load_format):
            log.info("Downloading the weights of %s (%s)", self.name, self.file)
            _download(self._repository, self.commit, [*map(escape, self._parts)], self.download_dir)

    def weight_files(self, load_format: LoadFormat) -> list[Path]:
        paths = [self.folder / part for part in self._parts]
        return paths if load_format != "dummy" and all(map(Path.exists, paths)) else []

    @cached_property
    def _generation_config(self) -> dict[str, Any]:
        from endstop.checkpoint.gguf.generation import generation_config_of

        return generation_config_of(self.header.metadata)

    @property
    def _parts(self) -> list[str]:
        return gguf_parts(self.file)

    @property
    def _repository(self) -> str:
        return self.name.partition(":")[0]


def find_checkpoint(
    name: str, revision: str | None, with_code: bool, download_dir: str | None = None
) -> Checkpoint:
    """Fetches the config and the tokenizer, but no weights.

    `name` is a folder, a GGUF file, a repository, or a repository and a GGUF tag after a colon.
    """
    path, (repository, _, tag) = Path(name).expanduser(), name.partition(":")
    if path.is_file():
        return GgufCheckpoint(name, path.parent, file=gguf_parts(path.name)[0])
    if path.is_dir():
        found = Checkpoint(name, path)
    elif tag and (folder := Path(repository).expanduser()).is_dir():
        return GgufCheckpoint(name, folder, file=choose_file(repository, tag, _files_in(folder)))
    elif name.startswith((".", "/", "~")) or repository.lower().endswith(".gguf"):
        raise StartupError(f"{name} is not a folder or a file.")
    else:
        patterns = _ANY_FILE if tag else _SMALL_FILES + (["*.py"] if with_code else [])
        with disable_progress_bars():
            folder = _download(repository, revision, patterns, download_dir)
        found = Checkpoint(repository, folder, folder.name, download_dir)
        if tag:
            file = choose_file(repository, tag, *_files_of(found))
            return GgufCheckpoint(name, folder, found.commit, download_dir, file=file)
    if not any(os.path.exists(found.folder / file) for file in _USABLE_ALONE):
        refuse_untagged(name, _files_of(found)[0])
    return found


def _files_of(model: Checkpoint) -> tuple[list[str], str]:
    """Lists the files. If the hub can't be reached, the second value says so for an error."""
    if not model.commit:
        return _files_in(model.folder), ""
    try:
        return HfApi().list_repo_files(model.name, revision=model.commit), ""
    except Exception as error:
        log.debug("Can't list the files of %s: %s", model.name, first_line(error))
        return _files_in(model.folder), " in the hub cache, and the hub can't be reached"


def _files_in(folder: Path) -> list[str]:
    """A repository may keep each split GGUF file in a folder of its own."""
    paths = (*folder.glob("*"), *folder.glob("*/*.gguf"))
    return [path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path)]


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
        partial = getattr(error, "snapshot_path", None)
        if partial and patterns[0] in (_SMALL_FILES[0], *_ANY_FILE):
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
