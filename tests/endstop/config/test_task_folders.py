from pathlib import Path

import pytest

from endstop import cli
from endstop.config.reading import read_settings
from endstop.config.settings import ServeSettings, SidecarSettings
from endstop.contract.errors import StartupError
from tests.endstop.config.command_lines import reading, settings

PATHS = {"a": "tasks/one", "b": "/x y, z"}


def pairs(read):
    return {each.name: each.path for each in read.task}


def test_each_spelling_gives_the_same_tasks(tmp_path, monkeypatch):
    (config := tmp_path / "c.yaml").write_text("task: {a: tasks/one, b: '/x y, z'}")
    for words in (
        ["--task", "a=tasks/one", "--task", "b=/x y, z", "org/model"],
        ["--task", "a=tasks/one", "b=/x y, z", "org/model"],
        ["org/model", "--task", "generate", "--task=a=tasks/one", "--task", "b=/x y, z"],
        ["org/model", "--config", str(config)],
    ):
        read = settings(*words)
        assert (pairs(read), read.model, read.model_is_from_tasks) == (PATHS, "org/model", False)
    assert pairs(ServeSettings.read(task=PATHS | {"a": Path("tasks/one")})) == PATHS
    monkeypatch.setenv("ENDSTOP_TASK", "a=tasks/one,b=/x y, z")
    read = settings()
    assert (pairs(read), read.model_is_from_tasks) == (PATHS, True)


def test_vllms_variable_of_the_same_name_still_has_no_effect(monkeypatch):
    monkeypatch.setenv("ENDSTOP_TASK", "generate")
    read = reading()
    assert (read.settings.task, read.no_effect) == ((), ("ENDSTOP_TASK",))
    assert read_settings(SidecarSettings, {"upstream": "http://127.0.0.1:1"}).no_effect == ()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--task tasks/one", "--task: Give each task as NAME=FOLDER"),
        ("--task a=", "--task: path"),
        ("--task a=x --task a=y", "Two tasks are named a"),
        ("--task a=x --served-model-name a", "a is a name of the base model"),
        ("--task a=x --enable-lora --lora-modules a=y", "a is also a name in --lora-modules"),
    ],
)
def test_a_mistake_is_named(line, message):
    with pytest.raises(StartupError, match=message):
        settings(*line.split())


def test_the_sidecar_refuses_the_flag_and_the_variable(monkeypatch):
    sidecar = ["sidecar", "--upstream", "http://127.0.0.1:1"]
    with pytest.raises(StartupError, match="--task: the sidecar can't serve a task"):
        cli.run([*sidecar, "--task", "a=x"])
    monkeypatch.setenv("ENDSTOP_TASK", "a=x")
    with pytest.raises(StartupError, match="ENDSTOP_TASK: the sidecar can't serve a task"):
        cli.run(sidecar)
