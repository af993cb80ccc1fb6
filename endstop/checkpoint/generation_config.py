"""The defaults that a model's generation config gives for fields that a request omits."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from endstop.checkpoint.generation_keys import ignored_values
from endstop.checkpoint.hub import Checkpoint
from endstop.contract.errors import StartupError
from endstop.contract.request import Sampling

FILE = "generation_config.json"

_Stop = Annotated[str, Field(min_length=1)]


class _ModelValues(BaseModel):
    """The keys that describe the model's tokens. They apply whatever --generation-config is."""

    eos_token_id: int | list[int] = []
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[list[int]] = []


class _SamplingValues(_ModelValues, allow_inf_nan=False):
    """The keys that are applied. An absent key gets a neutral value, not transformers' default."""

    do_sample: bool = True
    temperature: float = Field(default=Sampling.temperature, ge=0)
    top_p: float = Field(default=Sampling.top_p, gt=0, le=1)
    top_k: int = Field(default=Sampling.top_k, ge=-1)
    min_p: float = Field(default=Sampling.min_p, ge=0, le=1)
    repetition_penalty: float = Field(default=Sampling.repetition_penalty, gt=0)
    max_new_tokens: int | None = Field(default=None, gt=0)
    stop_strings: _Stop | list[_Stop] = []


HONOURED = frozenset(_SamplingValues.model_fields)
_Values = TypeVar("_Values", bound=_ModelValues)


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: Sampling
    max_tokens: int | None
    eos: frozenset[int]
    stop_strings: tuple[str, ...] = ()
    ignored: Mapping[str, Any] = field(default_factory=dict)
    """The values that aren't applied here, although they may change transformers' replies."""


def read_generation_defaults(
    choice: str, model: Checkpoint, overrides: Mapping[str, Any] | None = None
) -> GenerationDefaults:
    """`choice` is --generation-config. The model's EOS and suppressed tokens always apply."""
    source = _chosen_source(choice, model)
    own = _read(_ModelValues, model)
    chosen = _read(_SamplingValues, source) if source else _SamplingValues()
    eos = token_ids(own.eos_token_id) | token_ids(chosen.eos_token_id)
    bad_words = own.bad_words_ids + chosen.bad_words_ids
    # Transformers never bans an EOS token, even if it is listed as a bad word.
    bad_tokens = {word[0] for word in bad_words if len(word) == 1} - eos
    merged = {
        "temperature": chosen.temperature if chosen.do_sample else 0.0,
        "suppress_tokens": {*own.suppress_tokens, *chosen.suppress_tokens, *bad_tokens},
        "begin_suppress_tokens": {*own.begin_suppress_tokens, *chosen.begin_suppress_tokens},
    }
    values = chosen.model_copy(update={**merged, **(overrides or {})})

    given = source.read_json(FILE) if source else {}
    ignored = ignored_values({key: given[key] for key in given if key not in HONOURED})
    if phrases := [word for word in chosen.bad_words_ids if len(word) > 1]:
        ignored["bad_words_ids"] = phrases
    if values.max_new_tokens:  # Transformers then ignores max_length too.
        ignored.pop("max_length", None)
    sampling = Sampling(
        **values.model_dump(include={"temperature", "top_p", "min_p", "repetition_penalty"}),
        top_k=max(values.top_k, 0),
        suppress_tokens=frozenset(values.suppress_tokens),
        begin_suppress_tokens=frozenset(values.begin_suppress_tokens),
    )
    stops = [values.stop_strings] if isinstance(values.stop_strings, str) else values.stop_strings
    return GenerationDefaults(sampling, values.max_new_tokens, eos, tuple(stops), ignored)


def token_ids(value: int | list[int] | None) -> frozenset[int]:
    return frozenset([value] if isinstance(value, int) else value or ())


def _chosen_source(choice: str, model: Checkpoint) -> Checkpoint | None:
    if choice in ("auto", "vllm"):
        return model if choice == "auto" else None
    folder = Path(choice).expanduser()
    if not (folder / FILE).is_file():
        raise StartupError(f"--generation-config must be auto, vllm or a folder with a {FILE}.")
    return Checkpoint(choice, folder)


def _read(kind: type[_Values], checkpoint: Checkpoint) -> _Values:
    values = checkpoint.read_json(FILE)
    try:
        return kind.model_validate({key: values[key] for key in values if values[key] is not None})
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise StartupError(
            f"{checkpoint.folder / FILE}, {error['loc'][0]}: {error['msg']}."
        ) from None
