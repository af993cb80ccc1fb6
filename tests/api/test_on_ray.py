"""A smoke set of the API tests on Ray: one for each kind of thing that crosses between replicas."""

# ruff: noqa: F401 (pytest runs the tests that are imported here, with this file's fixtures)

import pytest

from tests.api.test_beams import test_a_stop_string_ends_a_beam
from tests.api.test_constraints import (
    test_a_named_backend_enforces_a_schema_and_is_then_cached,
    test_a_set_holds_what_the_model_wrote_less_its_repeats,
)
from tests.api.test_decisions import test_no_answer_depends_on_the_other_questions_or_on_any_order
from tests.api.test_enum_options import test_each_member_s_probability_is_that_of_transformers
from tests.api.test_messages import (
    messages,
    test_a_streamed_message_equals_the_whole_one_and_hits_its_cache,
)
from tests.api.test_metrics import (
    test_prometheus_sees_the_tokens_that_replies_report,
    test_promtool_finds_no_fault,
)
from tests.api.test_sdk import (
    extraction,
    test_a_client_that_leaves_midway_cancels_its_request,
    test_a_repeated_prompt_is_cached_unless_its_salt_differs,
    test_a_seeded_stream_equals_the_whole_reply_with_its_logprobs,
    test_errors_become_the_sdks_own_exceptions,
    test_parse_raises_on_an_early_close_unless_it_is_reported_as_a_stop,
    test_scoring_a_text_gives_the_logprobs_that_generating_it_did,
)
from tests.api.test_stops import (
    count,
    test_a_long_stop_string_neither_delays_a_chunk_nor_makes_an_empty_one,
    test_characters_split_over_tokens_arrive_whole_with_their_logprobs,
)
from tests.api.test_tasks import (
    test_in_a_mixed_batch_a_task_gives_what_it_gives_alone,
    test_the_tasks_are_listed_under_their_base_model,
)
from tests.api.test_tools import test_a_response_streams_a_call_in_the_order_that_the_sdk_expects
from tests.api.test_values import (
    reference,
    test_a_fragment_of_a_label_decides_no_choice,
    test_a_quote_is_the_source_s_text_at_its_span,
)
from tests.conftest import SMOL
from tests.endstop.cluster.clusters import check_confined, on_ray, sabotaged, serve_on_ray
from tests.tasks import save_tasks
from tests.worker.engines import hub_model

pytestmark = [
    on_ray,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("smoke")


@pytest.fixture(scope="module")
def tasks(folder):
    return save_tasks(hub_model(SMOL), folder)


@pytest.fixture(scope="module")
def server(folder, tasks):
    # With no interval a stream's chunks are those of one process, unless it falls behind.
    flags = ("--stream-interval", 0, "--cpu-threads", 1)
    pairs = (f"{name}={path}" for name, path in tasks.items())
    with serve_on_ray("--task", *pairs, *flags, env=sabotaged(folder)) as server:
        yield server


@pytest.fixture(scope="module")
def base_url(server):
    return server.url


@pytest.fixture
def tiny(caller):
    return caller


def test_it_listens_on_loopback_alone_calls_nobody_and_leaves_the_home_alone(server, folder):
    check_confined(server, folder)
