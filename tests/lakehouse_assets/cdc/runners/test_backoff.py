"""When a stopped table is tried again."""

import pytest

from lakehouse_assets.cdc.runners.backoff import Backoff


@pytest.mark.parametrize(
    ("first", "longest", "tries"), [(0, 4, [0, 1, 3, 7, 11, 15, 19]), (2, 8, [2, 6, 14])]
)
def test_pauses_double_up_to_the_longest(first, longest, tries):
    backoff = Backoff(first, longest)
    assert [now for now in range(20) if backoff.due(["t"], now)] == tries


def test_a_table_that_has_recovered_starts_again_and_the_others_wait_on():
    backoff = Backoff(0, 60)
    assert [backoff.due("ab", now) for now in (0, 1, 3)] == [{"a", "b"}] * 3
    backoff.forget("a")
    assert backoff.due("ab", 4) == {"a"}
