import re
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

import endstop
from endstop import cli
from endstop.config import vllm_flags
from endstop.config.reading import read_settings
from endstop.config.settings import ServeSettings, SidecarSettings
from endstop.config.vllm_flags import FLAGS, Alias
from endstop.contract.errors import StartupError, Unservable
from tests.endstop.config.command_lines import reading, refusal, settings

HERE = Path(__file__).parent
RECIPES = yaml.safe_load((HERE / "vllm_command_lines.yaml").read_bytes())


def model_of(recipe):
    return next(word for word in recipe["line"].split() if "/" in word)


def named(error):
    return sorted(re.findall(r"(?:^|; )(?:unknown flag )?(--?[\w-]+)", error.message))


@pytest.mark.parametrize("recipe", RECIPES, ids=model_of)
def test_a_public_line_parses_or_names_all_that_we_lack(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in recipe.get("files", {}).items():
        Path(name).write_text(text)
    line = recipe["line"].removeprefix("vllm serve ")
    if "refused" in recipe:
        error = refusal(line)
        assert isinstance(error, Unservable)
        assert named(error) == recipe["refused"]
        assert error.message.count("Endstop doesn't support") == len(recipe["refused"])
    else:
        assert settings(*shlex.split(line)).model == model_of(recipe)


def test_no_flag_of_vllm_is_unknown_and_only_two_are_also_settings():
    names = (HERE / "vllm_flag_names.txt").read_text().partition("\n")[2].split()
    words = [word for name in names for word in (name, "1")]
    given = cli.build_parser().read(["serve", *words])
    assert [name for name in given if name.startswith("-")] == []
    assert FLAGS.keys() & ServeSettings.model_fields.keys() == {"task", "kv_cache_dtype"}
    known = FLAGS.keys() | ServeSettings.model_fields.keys()
    assert {row.name for row in FLAGS.values() if isinstance(row, Alias)} <= known


def test_no_flag_is_in_two_of_the_tables():
    tables = tomllib.loads(Path(vllm_flags.__file__).with_suffix(".toml").read_text())
    keyed = [*tables["aliases"].values(), *tables["unsupported"].values()]
    listed = [names.split() for topic in tables["ignored"].values() for names in topic.values()]
    assert sum(map(len, keyed + listed)) == len(FLAGS)


@pytest.mark.parametrize(
    "flag",
    [
        "--enable-chunked-prefill",
        "--no-enable-chunked-prefill",
        "--enable-chunked-prefill=False",
        "--enable-chunked-prefill True",
        "--no-enable-sleep-mode",
        "--kv-cache-dtype auto",
        "--kv-cache-dtype bfloat16",
        "--kv-cache-dtype float16",
        "--num_scheduler_steps 8",
        "--swap-space 4",
        "--cpu-offload-gb 0.0",
        "--task generate",
        "--mm-processor-cache-gb 0",
        "--media-io-kwargs.video.num_frames 8",
        "--hf-overrides {}",
        "--uvicorn-log-level warning",
        "--max-lora-rank 64",
        "--enable-lora",
        "--stream-interval 20",
        "--tokenizer-revision main",
        "-O3",
        "-O 2",
        "-cc.cudagraph_mode=NONE",
        "-tp 1",
        "-dp=1",
    ],
)
def test_a_flag_with_no_effect_is_listed_and_leaves_the_model_after_it_alone(flag):
    read = reading(*shlex.split(flag), "a/b")
    assert (read.settings.model, len(read.no_effect)) == ("a/b", 1)
    assert read.settings.model_fields_set <= {"model", "enable_lora", "stream_interval"}


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--kv-cache-dtype fp8_e5m2", "'fp8_e5m2', only 'auto' or 'fp8'"),
        ("--kv-cache-dtype nvfp4", "'nvfp4', only 'auto' or 'fp8'"),
        ("--quantization bitsandbytes", "'bitsandbytes', only 'int4', 'int8', 'awq'"),
        ("-tp 2", "tensor parallelism"),
        ("--tensor-parallel 2", "tensor parallelism"),
        ("--data-parallel-size 4", "--ray --replicas"),
        ("--task embed", "other than generating"),
        ("--limit-mm-per-prompt.image 0 --limit-mm-per-prompt.video=10", "audio or video"),
        ("--media-io-kwargs.image.rgba_background_color [0,0,0]", "reading an image's file"),
        ("--enable-tower-connector-lora", "adapters for images"),
        ("--allowed-local-media-path /srv", "name a file"),
        ("--hf-overrides.rope_parameters.factor 4", "config.json"),
        ("--enable-sleep-mode", "sleep mode"),
        ("--no-exclude-tools-when-tool-choice-none", "tool_choice none"),
        ("--ssl-ca-certs ca.pem", "TLS"),
        ("--revision v2 --tokenizer-revision main", "another revision"),
        ("--tool-call-parser no_such_family", "'no_such_family', only 'auto', 'hermes'"),
        ("--structured-outputs-config.enable_in_reasoning true", "constraints on reasoning"),
    ],
)
def test_a_value_that_asks_for_what_we_lack_is_refused(flag, cause):
    error = refusal(f"a/b {flag}")
    assert isinstance(error, Unservable)
    assert cause in error.message


@pytest.mark.parametrize(
    ("given", "meant"), [("fp8", "fp8"), ("fp8_e4m3", "fp8"), ("bfloat16", "auto")]
)
def test_the_kv_caches_type_is_read_from_a_flag_or_a_variable(given, meant, monkeypatch):
    assert settings("a/b", "--kv-cache-dtype", given).worker.kv_cache_dtype == meant
    monkeypatch.setenv("ENDSTOP_KV_CACHE_DTYPE", given)
    assert settings("a/b").worker.kv_cache_dtype == meant
    assert settings("a/b", "--kv-cache-dtype", "auto").worker.kv_cache_dtype == "auto"


FAULTS = {
    "--hf-token": "--hf-token hunter2",
    "--redis-url": "--redis-url redis://:hunter2@host",
    "--tokn": "--tokn -hunter2",
    "--secret": "--secret.key=hunter2",
    "--api-key": "--api-key 'hunter2 '",
    "--port": "--port hunter2",
    "--tensor-parallel-size": "-tp 8",
    "--kv-transfer-config": """--kv-transfer-config '{"password": "hunter2"}'""",
    "--quantization": "-q bitsandbytes",
    "--reasoning-parser": "--reasoning-parser no_such_family",
}
FINE = ["--swap-space 4", "--enforce-eager", "--seed -1", "--async-scheduling"]


@examples(max_examples=25)
@given(st.sets(st.sampled_from(sorted(FAULTS)), min_size=1), st.randoms())
def test_all_faults_are_named_in_one_line_with_no_secret(flags, random):
    parts = [FAULTS[flag] for flag in sorted(flags)] + FINE
    random.shuffle(parts)
    error = refusal(" ".join(["a/b", *parts]))
    assert named(error) == sorted(flags)
    assert "hunter2" not in error.message
    assert "\n" not in error.message


@pytest.mark.parametrize(
    "line",
    [
        """--structured-outputs-config '{"backend": "guidance", "disable_any_whitespace": true}'""",
        "--structured-outputs-config.backend guidance "
        "--structured_outputs_config.disable_any_whitespace=true",
        """--structured-outputs-config.disable_any_whitespace True
        --structured-outputs-config '{"backend": "guidance", "reasoning_parser": ""}'""",
        "--guided-decoding-backend guidance --guided-decoding-disable-any-whitespace",
        "--guided-decoding-backend guidance:disable-any-whitespace",
    ],
)
def test_each_spelling_of_the_constraint_defaults_works_in_both_servers(line):
    words = shlex.split(line)
    sidecar = reading(*words, "--upstream=http://a", command="sidecar", kind=SidecarSettings)
    for read in (reading(*words), sidecar):
        assert (read.settings.backend, read.settings.whitespace) == ("llguidance", None)
        assert not read.no_effect


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--backend outlines --guided-decoding-backend xgrammar", "disagree"),
        ("--guided-decoding-backend regex", "--guided-decoding-backend: "),
        ("--structured-outputs-config xgrammar", "must be a JSON object"),
        ("--structured-outputs-config.bakend xgrammar", "no option 'bakend'"),
        ("--override-generation-config.top_p 2", "top_p: "),
        ("--override-generation-config.beams 2", "beams: "),
        ("--default-chat-template-kwargs [1]", "--default-chat-template-kwargs: "),
        ("--enforce-eager=hunter2", "--enforce-eager/--no-enforce-eager takes no value"),
        ("--ray --stream-interval 20", "in seconds"),
    ],
)
def test_a_mistake_is_named(line, message):
    assert message in refusal(line).message


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_quantization_takes_vllms_names_on_any_device(device):
    names = "int4 int8 awq awq_marlin gptq gptq_marlin fp8 compressed-tensors moe_wna16 mxfp4"
    spellings = {name: name for name in names.split()} | {"AWQ": "awq", "None": None}
    for spelling, name in spellings.items():
        assert settings("--device", device, "-q", spelling).quantization == name


def test_keys_may_follow_one_flag_once_the_model_is_given():
    assert settings("a/b", "--api-key", "x", "y", "z", "--port", 1).api_key == ("x", "y", "z")


def test_variables_have_the_same_answers_and_a_flag_beats_them(monkeypatch):
    monkeypatch.setenv("ENDSTOP_GUIDED_DECODING_BACKEND", "outlines")
    monkeypatch.setenv("ENDSTOP_TENSOR_PARALLEL_SIZE", "2")
    assert refusal("a/b").message.startswith("ENDSTOP_TENSOR_PARALLEL_SIZE: ")
    assert settings("-tp", 1).backend == "outlines"


def test_the_command_logs_one_line_of_flags_with_no_effect(monkeypatch, caplog):
    started = []
    monkeypatch.setattr("endstop.commands.serve.serve", started.append)
    monkeypatch.setattr(cli, "start_logging", lambda _: None)
    line = "serve casperhansen/mixtral-instruct-awq --quantization awq --swap-space 4 -O3"
    cli.run(line.split())
    assert started[0].quantization == "awq"
    assert caplog.messages == [
        "These flags have no effect here: --swap-space, --optimization-level"
    ]


class Opened(Exception):
    """Carries the settings with which LLM would have opened the model."""


@pytest.mark.parametrize(
    ("model", "given", "expected"),
    [
        (
            "hugging-quants/Meta-Llama-3.1-8B-Instruct-AWQ-INT4",
            {"max_model_len": 2000, "enable_prefix_caching": True, "num_scheduler_steps": 1},
            {"max_model_len": 2000},
        ),
        (
            "mistralai/Mistral-7B-Instruct-v0.3",
            {
                "enforce_eager": True,
                "guided_decoding_backend": "xgrammar",
                "tokenizer_mode": "mistral",
            },
            {"backend": "xgrammar", "tokenizer_mode": "mistral"},
        ),
        (
            "a/b",
            {
                "structured_outputs_config": {"backend": "outlines"},
                "limit_mm_per_prompt": {"image": 0},
                "enable_prefix_caching": None,
                "hf_overrides": None,
                "download_dir": Path("models"),
                "seed": 0,
            },
            {"backend": "outlines", "download_dir": "models", "seed": 0}
            | {"limit_mm_per_prompt": {"image": 0}, "language_model_only": True},
        ),
    ],
)
def test_llm_takes_the_same_names(model, given, expected, monkeypatch):
    def stop(settings):
        raise Opened(settings)

    monkeypatch.setattr("endstop.llm.runtime.open_model", stop)
    with pytest.raises(Opened) as opened:
        endstop.LLM(model, **given)
    assert opened.value.args[0].model_dump(include={"model", *expected}) == expected | {
        "model": model
    }


def test_llm_and_the_builder_name_all_faults_at_once():
    from endstop.cluster import build_app

    faults = {"max_len": 1, "kv_cache_dtype": "fp8_e5m2", "swap_space": 4}
    for start in (lambda: endstop.LLM("a/b", **faults), lambda: build_app(faults)):
        with pytest.raises(Unservable, match=r"^max_len is not a setting.*; --kv-cache-dtype: "):
            start()


def test_a_command_that_runs_no_model_takes_no_flag_of_an_engine():
    with pytest.raises(StartupError, match="unknown flag --swap-space"):
        read_settings(SidecarSettings, {"upstream": "http://a", "swap_space": 4})


@pytest.mark.parametrize(
    ("flags", "most"),
    [
        ("", 999),
        ("""--limit-mm-per-prompt '{"image": 2, "video": 0}'""", 2),
        ("""--limit-mm-per-prompt '{"image": {"count": 3, "width": 512, "height": 512}}'""", 3),
        ("--limit-mm-per-prompt image=4,audio=0", 4),
        ("--limit-mm-per-prompt.image.count 5", 5),
        ("--limit-mm-per-prompt.video 0", 999),
        ("--limit-mm-per-prompt.image 0", 0),
    ],
)
def test_the_limit_on_images_is_read_in_each_syntax_and_0_leaves_out_the_tower(flags, most):
    read = reading("a/b", *shlex.split(flags))
    assert not read.no_effect
    assert read.settings.gateway.max_images == most
    assert read.settings.worker.language_model_only == (most == 0)


@pytest.mark.parametrize("value", ["2", "0", "images=2", "image=-1", "image=x", "image=true"])
def test_a_limit_on_images_in_another_syntax_is_refused(value):
    assert "must be like" in refusal(f"a/b --limit-mm-per-prompt {value}").message


def test_the_image_flags_keep_their_types_in_a_config_file(tmp_path):
    (file := tmp_path / "serve.yaml").write_text(
        "limit-mm-per-prompt: {image: 2}\n"
        "mm-processor-kwargs: {do_image_splitting: false, size: {longest_edge: 512}}\n"
        "allowed-media-domains: [cdn.example.com]\n"
    )
    read = reading("--config", str(file), "--mm-processor-kwargs.size.longest_edge=64").settings
    assert (read.max_images, read.gateway.allowed_media_domains) == (2, ("cdn.example.com",))
    assert read.worker.mm_processor_kwargs == {"size": {"longest_edge": 64}}
    assert reading("--config", str(file)).settings.worker.mm_processor_kwargs == {
        "do_image_splitting": False,
        "size": {"longest_edge": 512},
    }
