import pytest
from hypothesis import given
from hypothesis import strategies as st

from endstop.gateway.decisions.bodies import Question
from endstop.gateway.decisions.wording import MOST_LISTED, wordings_of
from tests.gateway.decisions.questions import choice, score

MANY = [f"topic {letter}" for letter in "abcdefghijklmnopqrstuvwxyz"][: MOST_LISTED + 1]
_VALUES = st.booleans() | st.text('aAb_ ",\n\\', max_size=4)
_VALUES |= st.sampled_from(["true", "True", "true (boolean)", "card_lost", "CardLost", "card lost"])


def worded(question):
    return wordings_of(Question.model_validate(question))


@pytest.mark.parametrize(
    ("values", "answers"),
    [
        (
            ["card_lost", "TOP_UP", "reverted_payment?"],
            ["card lost", "top up", "reverted payment?"],
        ),
        (["PlayMusic", "getWeather", "Other"], ["play music", "get weather", "other"]),
        (["YouTube", "Netflix", "iPhone"], ["YouTube", "Netflix", "iPhone"]),
        (["card_lost", "card lost", "top_up"], ["card_lost", "card lost", "top up"]),
        ([True, "true", False], ["true (boolean)", "true", "false"]),
        (['say "no"', "a\nb", ""], [r"say \"no\"", r"a\nb", '"']),
        ([("A", "Billing"), ("B", "A  lost\nparcel")], ["Billing", "A lost parcel"]),
        ([("option_1", "Yes"), ("option_2", "No")], ["Yes", "No"]),
        ([("账单", "Billing"), ("退货", "Returns")], ["账单", "退货"]),
        ([("up", "A rise"), ("down", "A fall")], ["up", "down"]),
        ([("A", "Billing"), "B"], ["A", "B"]),
    ],
)
def test_the_model_answers_in_words(values, answers):
    assert list(worded(choice(*values))[-1].answers) == answers


@given(st.lists(_VALUES, min_size=2, max_size=20, unique=True), st.booleans(), st.randoms())
def test_distinct_options_stay_distinct_and_their_order_changes_no_prompt(
    values, described, random
):
    options = [(each, f"is {each!r}") if described else each for each in values]
    order = random.sample(range(len(values)), len(values))
    shuffled = worded(choice(*(options[at] for at in order)))
    for first, second in zip(worded(choice(*options)), shuffled, strict=True):
        assert len(set(first.answers)) == len(values)
        assert second.question == first.question
        assert second.answers == tuple(first.answers[at] for at in order)


@pytest.mark.parametrize("labels", [["low", "high"], MANY], ids=["few", "many"])
@pytest.mark.parametrize("kind", [choice, score])
def test_every_description_reaches_the_model(kind, labels):
    wordings = worded(kind(*((label, f"about {label}.") for label in labels[1:]), labels[0]))
    assert all(f"- {label}: about {label}." in wordings[-1].question for label in labels[1:])


def test_a_long_choice_is_asked_without_its_list_and_a_score_keeps_its_order():
    [unlisted] = worded(choice(*MANY))
    assert (unlisted.question, unlisted.answers[0]) == ("Question: Which?", 'topic a"')
    [ordered] = worded(score(*reversed(MANY)))
    assert ordered.question == f"Options: {', '.join(reversed(MANY))}\n\nQuestion: How much?"


def test_a_label_with_a_comma_is_still_one_option():
    _, wording = worded(choice("red, white", "blue"))
    assert wording.question.endswith("Options:\n- blue\n- red, white")
