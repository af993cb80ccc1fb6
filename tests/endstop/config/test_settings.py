import re
from dataclasses import fields

import pytest

from endstop.config.base import flag
from endstop.config.batch_settings import BatchSettings
from endstop.config.fit_settings import FitSettings
from endstop.config.flags import shown_default
from endstop.config.settings import CheckSettings, ServeSettings, SidecarSettings
from endstop.contract.errors import StartupError
from endstop.gateway.options import GatewayOptions
from endstop.grammar_cache.options import CacheOptions
from endstop.worker.options import WorkerOptions
from tests.conftest import ROOT
from tests.endstop.config.command_lines import settings

DOCS = ROOT / "docs" / "settings.md"


def test_every_option_of_every_package_is_a_setting_with_the_same_default():
    derived = {"model_names", "sampling", "stop_strings", "whitespace", "adapters", "max_images"}
    for kind in (WorkerOptions, CacheOptions, GatewayOptions):
        assert {field.name for field in fields(kind)} - derived <= set(ServeSettings.model_fields)
    assert settings().options(WorkerOptions) == WorkerOptions()
    assert settings().options(CacheOptions) == CacheOptions()


def test_an_option_s_declaration_gives_its_setting_the_help_text_and_the_secrecy():
    assert "Any more get a 429." in ServeSettings.model_fields["max_queue"].description
    read = settings("--api-key=hunter2", "--redis=redis://:hunter2@host", "--max-queue=2k")
    assert (read.worker.max_queue, read.gateway.api_key) == (2000, ("hunter2",))
    assert "hunter2" not in repr([read, read.gateway, read.options(CacheOptions)])


def test_the_docs_list_every_setting_with_its_default_and_no_other():
    rows = re.findall(r"^\| `(--[\w-]+)[^|]*\| *([^|]*?) *\|", DOCS.read_text(), re.MULTILINE)
    documented = {name: default.strip("`") for name, default in rows}
    declared = (
        FitSettings.model_fields
        | BatchSettings.model_fields
        | ServeSettings.model_fields
        | CheckSettings.model_fields
        | SidecarSettings.model_fields
    )
    others = {"--config": "", "--structured-outputs-config": ""}
    assert documented == others | {
        flag(name): shown_default(name, declared[name]) for name in declared
    }
    assert all(field.description for field in declared.values())


def test_a_flag_beats_a_variable_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("ENDSTOP_MODEL", "from/variable")
    monkeypatch.setenv("ENDSTOP_MAX_N", "3")
    monkeypatch.setenv("ENDSTOP_ENFORCE_EAGER", "1")
    monkeypatch.setenv("ENDSTOP_SERVED_MODEL_NAME", "a, b c")
    monkeypatch.setenv("ENDSTOP_REDIS", "")
    read = settings()
    assert (read.model, read.max_n, read.enforce_eager) == ("from/variable", 3, True)
    assert (read.served_model_name, read.redis) == (("a", "b", "c"), None)
    read = settings("from/flag", "--max-n", "5", "--no-enforce-eager")
    assert (read.model, read.max_n, read.enforce_eager) == ("from/flag", 5, False)


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("--api-key one --api-key two a/b", "api_key", ("one", "two")),
        ("--model a/b", "model", "a/b"),
        ("--max-model-len 8k", "max_model_len", 8000),
        ("--max_model_len=8K", "max_model_len", 8192),
        ("--max-model-len -1", "max_model_len", None),
        ("--kv-cache-memory-bytes 1.5GiB", "kv_cache_memory_bytes", 3 * 2**29),
        ("--max-body-bytes 2MB", "max_body_bytes", 2_000_000),
        ("--dtype half", "dtype", "float16"),
        ("--backend guidance", "backend", "llguidance"),
        ("--served-model-name a_b c --served-model-name d", "served_model_name", ("a_b", "c", "d")),
        ("--no-enable-prefix-caching", "enable_prefix_caching", False),
        ("--disable-any-whitespace", "whitespace", None),
        ("--whitespace-pattern=", "whitespace", ""),
    ],
)
def test_flags_are_spelled_as_in_vllm(line, name, value):
    assert getattr(settings(*line.split()), name) == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--port 70000", "--port: "),
        ("--gpu-memory-utilization 90", "--gpu-memory-utilization: "),
        ("--compile-timeout nan", "--compile-timeout: "),
        ("--max-num-seqs 0", "--max-num-seqs: "),
        ("--dtype int8", "'bfloat16'"),
        ("--whitespace-pattern x --disable-any-whitespace", "not both"),
        ("--redis-url redis://:hunter2@host", "unknown flag --redis-url"),
        ("--redis-url=redis://:hunter2@host", "unknown flag --redis-url"),
        ("a/b c/d", "too many arguments"),
    ],
)
def test_a_bad_flag_is_named_and_no_secret_is_repeated(line, message):
    with pytest.raises(StartupError, match=message) as raised:
        settings(*line.split())
    assert "hunter2" not in raised.value.message


def test_a_bad_variable_is_named_but_kubernetes_service_link_is_no_port(monkeypatch):
    monkeypatch.setenv("ENDSTOP_PORT", "tcp://10.0.0.1:80")
    assert settings().port == 8000
    monkeypatch.setenv("ENDSTOP_PORT", "eighty")
    with pytest.raises(StartupError, match="ENDSTOP_PORT: "):
        settings()
