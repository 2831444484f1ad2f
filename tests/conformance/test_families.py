"""Each family against transformers, and against its own solo runs."""

import families
import pytest


@pytest.fixture(scope="module", params=families.CASES)
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, families.build(request.param, folder)


def test_float32_matches_transformers_past_the_window(case, start, scale):
    folder, oracle = case
    with start(folder, dtype="float32") as llm:
        assert families.errors(llm, oracle, families.tokens(scale(600, families.WINDOW + 4))).max() < 1e-3


@pytest.mark.heavy
def test_bfloat16_is_near_it(case, start):
    folder, oracle = case
    with start(folder) as llm:
        assert families.errors(llm, oracle, families.tokens(600)).mean() < 0.08


@pytest.mark.heavy
def test_batching_chunking_and_preemption_change_no_bit(case, pytestconfig):
    families.check_equality(case[0], device=pytestconfig.option.device)
