"""The NumPy and the compiled forms of the record operations, against plain loops."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mlejax.core.tree import recompute_where, repeat_while

STARTS = np.random.default_rng(0).integers(1, 200, 37)


def count_halvings(value):
    return int(value).bit_length() - 1


@pytest.mark.parametrize("group_size", [None, 5, 64])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["numpy", "jit"])
def test_each_member_advances_until_it_stops(transform, group_size):
    def run(values):
        def advance(members, record):
            return record[0] // 2, record[1] + 1, members + 0 * record[2]

        return repeat_while(lambda record: record[0] > 1, advance, (values, 0 * values, 0 * values), 37, group_size)

    _, counts, members = transform(run)(STARTS)
    assert_array_equal(counts, [*map(count_halvings, STARTS)])
    assert_array_equal(members, np.arange(37) * (STARTS > 1))


@pytest.mark.parametrize("threshold", [0, 150, 200])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["numpy", "jit"])
def test_only_masked_members_are_recomputed(transform, threshold):
    def run(values, threshold):
        return recompute_where(values > threshold, values, lambda selected: -selected, values)

    assert_array_equal(transform(run)(STARTS, threshold), np.where(threshold < STARTS, -STARTS, STARTS))
