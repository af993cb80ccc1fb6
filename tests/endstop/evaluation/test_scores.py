import json
import random

import pytest
from scipy.stats import binomtest
from sklearn.dummy import DummyClassifier
from sklearn.metrics import accuracy_score, f1_score, precision_recall_fscore_support
from sklearn.preprocessing import MultiLabelBinarizer

from endstop.evaluation.comparing import compare, unanswered
from endstop.evaluation.intervals import share
from endstop.evaluation.scores import score

VALUES = ["a", "b", "c"]


def scored(labels, answers):
    return score([compare(*pair, {}) for pair in zip(labels, answers, strict=True)])


def document(rng):
    tags = rng.sample(VALUES, rng.randrange(3))
    return {"kind": rng.choice(VALUES), "name": rng.choice([*VALUES, None, None]), "tags": tags}


def facts(row, fields):
    return {
        f"{name}={value}"
        for name in fields
        for value in (row[name] if name == "tags" else [row[name]])
        if value
    }


def by_sklearn(labels, answers, fields):
    sides = [[facts(row, fields) for row in side] for side in (labels, answers)]
    binarizer = MultiLabelBinarizer().fit(sides[0] + sides[1])
    matrices = list(map(binarizer.transform, sides))
    scores = precision_recall_fscore_support(*matrices, average="micro", zero_division=0)
    return scores[:3], accuracy_score(*matrices)


@pytest.mark.parametrize("seed", range(10))
def test_scores_are_scikit_learns(seed):
    rng = random.Random(seed)
    labels = [document(rng) for _ in range(rng.randrange(10, 60))]
    answers = [row if rng.random() < seed / 10 else document(rng) for row in labels]
    scores, accuracies = scored(labels, answers), []
    for field, name in (("/kind", "kind"), ("/name", "name"), ("/tags/*", "tags")):
        wanted, accuracy = by_sklearn(labels, answers, [name])
        own = scores.fields[field]
        assert (own.precision.value, own.recall.value, own.f1.value) == pytest.approx(wanted)
        accuracies.append(accuracy)
    wanted, accuracy = by_sklearn(labels, answers, ["kind", "name", "tags"])
    own = scores.overall
    assert (own.precision.value, own.recall.value, own.f1.value) == pytest.approx(wanted)
    assert scores.rows_right.value == pytest.approx(accuracy)
    assert scores.fields_right.value == pytest.approx(sum(accuracies) / 3)


@pytest.mark.parametrize("seed", range(5))
def test_the_baselines_are_those_of_a_dummy_classifier(seed):
    rng = random.Random(seed)
    column = rng.choices(["none", *VALUES], rng.sample([8, 3, 2, 1], 4), k=80)
    labels = [{"name": None if each == "none" else each} for each in column]
    scores = scored(labels, [{"name": rng.choice(VALUES)} for _ in labels])
    dummies = DummyClassifier(), DummyClassifier(strategy="constant", constant="none")
    for own, dummy in zip((scores.always_commonest, scores.always_null), dummies, strict=True):
        answers = dummy.fit(column, column).predict(column)
        assert own.f1 == pytest.approx(f1_score(column, answers, labels=VALUES, average="micro"))
        assert own.fields_right == own.rows_right == pytest.approx(accuracy_score(column, answers))


@pytest.mark.parametrize(("right", "rows"), [(5, 5), (0, 5), (1, 1), (7, 20), (390, 500)])
def test_one_value_in_each_row_gets_wilsons_interval(right, rows):
    f1 = scored(["a"] * rows, ["a"] * right + ["b"] * (rows - right)).overall.f1
    assert (f1.low, f1.high) == pytest.approx(binomtest(right, rows).proportion_ci(method="wilson"))


@pytest.mark.parametrize("rows", [5, 40])
@pytest.mark.parametrize("chances", [(0.8, 0.8), (0.4, 1), (0, 1, 1, 1, 1)])
def test_an_interval_covers_the_truth_though_a_rows_values_err_together(rows, chances):
    rng, truth, covered = random.Random(0), sum(chances) / len(chances), 0
    for _ in range(400):
        drawn = [(rng.choice(chances), rng.randint(1, 6)) for _ in range(rows)]
        found = share((sum(rng.random() < p for _ in range(size)), size) for p, size in drawn)
        covered += found.low <= truth <= found.high
    assert covered / 400 >= 0.92


def test_a_failed_row_lowers_recall_and_not_precision():
    scores = score([compare({"a": 1}, {"a": 1}, {}), unanswered({"a": 1}, {}), unanswered({}, {})])
    assert (scores.overall.precision.value, scores.overall.recall.value) == (1, 0.5)
    assert scores.rows_right.value == 1 / 3
    assert list(json.loads(json.dumps(scores.as_json()))["fields"]) == ["/a"]
