import io
import json

import pytest

from endstop.cli import run
from endstop.commands.check.command import check
from endstop.commands.schema_file import read_schema_file
from endstop.config.settings import CheckSettings
from endstop.contract.constraint import Constraint, JsonSchema
from endstop.contract.errors import EndstopError
from tests.tokenizers import sentencepiece_like

SCHEMA = {
    "type": "object",
    "properties": {"größe": {"type": "integer", "not": {"multipleOf": 7}}},
    "required": ["größe"],
}
CONSTRAINT = Constraint(JsonSchema(json.dumps(SCHEMA, ensure_ascii=False, separators=(",", ":"))))
NAMED = {"name": "size", "strict": True, "schema": SCHEMA}
FORMAT = {"type": "json_schema", "json_schema": NAMED}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "schema.json"


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sentencepiece_like().save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return str(folder)


@pytest.mark.parametrize(
    "document",
    [
        SCHEMA,
        json.dumps(SCHEMA),
        FORMAT,
        NAMED,
        {"json_schema": NAMED},
        {"type": "json_schema", **NAMED},
        {"model": "any", "messages": [], "response_format": FORMAT},
    ],
)
def test_a_schema_is_found_however_it_is_wrapped(file, document):
    file.write_text(json.dumps(document))
    assert read_schema_file(str(file), CheckSettings()) == CONSTRAINT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_from_any_editor_reads_the_same_from_a_path_or_stdin(file, encoding, monkeypatch):
    text = json.dumps(SCHEMA, indent="\t", ensure_ascii=False) + "\n"
    file.write_text(text, encoding=encoding, newline="\r\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(file.read_bytes())))
    for name in (str(file), "-"):
        assert read_schema_file(name, CheckSettings()) == CONSTRAINT


def test_the_constraint_options_apply(file):
    file.write_text(json.dumps(SCHEMA))
    settings = CheckSettings(
        disable_any_whitespace=True, disable_additional_properties=False, backend="guidance"
    )
    expected = Constraint(CONSTRAINT.shape, None, False, "llguidance")
    assert read_schema_file(str(file), settings) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "line 1"),
        (b'{\n"type": "object",\n,}', "line 3"),
        ('{\n"const": "é"}'.encode("cp1252"), "Line 2 is not UTF-8"),
        (b"[]", "must hold a JSON object"),
        (b'{"type": "text"}', "no constraint"),
        (b'{"type": "json_schema"}', "needs json_schema.schema"),
        (b'{"properties": {"a": {"type": "text"}}}', "/properties/a"),
    ],
)
def test_an_error_names_the_file_and_the_place(file, weightless, content, cause):
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(EndstopError, match=cause) as raised:
        check(str(file), CheckSettings(model=weightless))
    assert raised.value.message.startswith(f"{file}: ")


def test_the_report_says_how_each_keyword_is_enforced_without_any_weights(file, weightless, capsys):
    file.write_text(json.dumps({"type": "array", "minItems": 2, "uniqueItems": True}))
    arguments = ["check", str(file), "--model", weightless, "--backend", "llguidance"]
    run([*arguments, "--json"])
    report = json.loads(capsys.readouterr().out)
    enforced = {row["pointer"]: row["enforced_by"] for row in report["keywords"]}
    assert (enforced["/minItems"], enforced["/uniqueItems"]) == ("grammar", "grammar")
    assert len(json.loads(report["shortest_document"])) == 2

    run(arguments)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"Backend: llguidance", "/uniqueItems grammar", report["shortest_document"]} <= set(
        lines
    )


def test_a_class_is_told_what_its_own_schema_leaves_out(tmp_path, weightless, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "berths.py").write_text(
        "import pydantic\nclass Berths(pydantic.BaseModel):\n"
        "    by_number: dict[int, bool]\n    by_name: dict[str, bool]\n"
    )
    run(["check", "berths:Berths", "--model", weightless])
    warnings = capsys.readouterr().out.split("\n\n")[1]
    assert '{"propertyNames": {"type": "integer"}}' in warnings
    assert warnings.splitlines()[1:] == ["  #/properties/by_number"]


def test_a_pydantic_class_is_reported_with_its_warnings_and_examples(
    tmp_path, weightless, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tide_models.py").write_text(
        "import pydantic\nclass Tide(pydantic.BaseModel):\n    port: str\n    metres: int\n"
    )
    good = json.dumps({"port": "Évora", "metres": 4}, indent=2, ensure_ascii=False) + "\n"
    (tmp_path / "good.json").write_text(good, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "bad.json").write_text(good.replace("4", "4.5"))
    examples = ["--example", "good.json", "--example", "bad.json"]
    with pytest.raises(SystemExit, match="1"):
        run(["check", "tide_models:Tide", "--model", weightless, *examples])
    summary, warnings, tried, *_ = capsys.readouterr().out.split("\n\n")
    assert summary.startswith("The grammar enforces the whole schema")
    assert "maxLength" in warnings and warnings.endswith("#/properties/port")
    assert tried.startswith("good.json can be written.\nbad.json:3:14 can't be written.")
    with pytest.raises(EndstopError, match="no attribute 'Tid'"):
        read_schema_file("tide_models:Tid", CheckSettings())
