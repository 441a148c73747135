"""Caches stay within their own bounds and the budget that they share."""

import gc

import numpy as np
import pytest

from schedsvc.model import memo as memos
from schedsvc.model.memo import MIB, CacheBudget, memo


@pytest.fixture
def budget(monkeypatch):
    monkeypatch.setattr(memos, "cache_budget", CacheBudget())
    memos.cache_budget.max_bytes = MIB
    return memos.cache_budget


def test_a_memo_counts_a_shared_argument_once_and_forgets_when_it_is_full():
    misses, large = [], "x" * (MIB // 8)

    @memo(1)
    def function(text, number):
        misses.append(number)
        return np.zeros(1)

    for number in [*range(100), *range(100)]:
        function(large, number)
    assert len(misses) == 100
    for number in range(3):
        function(f"{number}{large}", -1)
    function(large, 0)
    assert misses[-1] == 0


def test_together_they_keep_to_the_budget_and_the_small_one_is_spared(budget):
    misses = []
    small, large = memo()(misses.append), [memo()(len) for _ in range(5)]
    for number in range(2000):
        small("same")
        assert large[number % 5](f"{number:1000}") == 1000
        assert sum(each.cache_info().currsize for each in large) * 4000 < MIB
    assert misses == ["same"]


def test_a_memo_that_has_gone_leaves_its_room_to_the_others(budget):
    misses = []
    lasting = memo()(misses.append)
    lasting("x" * (MIB // 8))
    for _ in range(4):
        memo()(len)("y" * (MIB // 16))
        gc.collect()
    lasting("x" * (MIB // 8))
    assert len(misses) == 1
