"""An index that JAX would clamp, wrap or drop is an error, unless the user asks for that or masks the result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mlejax as mle
from tests.tracing.helpers import find_missing_elements

PARAMS = np.array([0.1, 0.2, 0.3])
gather_with_jvp = jax.custom_jvp(lambda p, codes: p[codes])
gather_with_jvp.defjvp(lambda primals, tangents: (gather_with_jvp(*primals), tangents[0][primals[1]]))
gather_with_vjp = jax.custom_vjp(lambda p, codes: p[codes])
gather_with_vjp.defvjp(lambda p, codes: (p[codes], codes), lambda codes, g: (jnp.zeros(3).at[codes].add(g), None))


def select_branch(p, code):
    return lax.switch(code, [lambda: p[0], lambda: p[1], lambda: p[2]])


def update(p, code):
    return lax.dynamic_update_index_in_dim(p, 1.0, code, 0).sum()


def apply_with_vmap(f):
    return lambda p, codes: jax.vmap(f, (None, 0))(p, codes)


def apply_with_scan(f):
    return lambda p, codes: lax.map(lambda code: f(p, code), codes)


INDEXING_FUNCTIONS = {
    "gather": lambda p, codes: p[codes],
    "take_along_axis": lambda p, codes: jnp.take_along_axis(jnp.tile(p, (4, 1)), codes[:, None], 1),
    "integer take": lambda p, codes: jnp.take(jnp.arange(3), codes) * p[0],
    "vmapped slice": apply_with_vmap(lambda p, code: p[code]),
    "switch": apply_with_scan(select_branch),
    "vmapped switch": apply_with_vmap(select_branch),
    "update": apply_with_scan(update),
    "vmapped update": apply_with_vmap(update),
    "vmapped scatter": apply_with_vmap(lambda p, code: p.at[code].multiply(2.0).sum()),
    "segment_max": lambda p, codes: jax.ops.segment_max(jnp.ones(4), codes, 3) * p,
    "bincount": lambda p, codes: jnp.bincount(codes, length=3) * p,
    "one_hot": lambda p, codes: jax.nn.one_hot(codes, 3) @ p,
    "select_n": lambda p, codes: lax.select_n(codes, *jnp.tile(p[:, None], 4)),
    "custom_jvp": gather_with_jvp,
    "custom_vjp": gather_with_vjp,
    "while": lambda p, codes: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, p[codes]), (0, jnp.zeros(4)))[1],
}


@pytest.mark.parametrize("f", INDEXING_FUNCTIONS.values(), ids=INDEXING_FUNCTIONS)
def test_invalid_code_is_an_error(f):
    assert not find_missing_elements(f, PARAMS, np.array([0, 1, 2, 0])).any()
    for code in 3, -1, 2**32:
        with pytest.raises(mle.InputError, match="out of range"):
            find_missing_elements(f, PARAMS, np.array([0, 1, code, 0]))


def test_deliberate_and_masked_indexes_are_accepted():
    def use_indexes(p, codes):
        is_valid = (codes >= 0) & (codes < 3)
        results = [
            p[-1] + p[np.array([-1, -2, -3, 0])],
            codes[jnp.arange(4) - 1],
            lax.map(lambda t: codes[t - 1], jnp.arange(4)),
            jnp.take(p, codes, mode="clip") + jnp.take(p, codes, mode="wrap"),
            p.at[abs(codes)].get(mode="fill", fill_value=0.0),
            jax.vmap(lambda code: jnp.take(p, code, mode="clip"))(codes),
            p[jnp.where(codes < 0, codes + 3, codes % 3)],
            jnp.where(is_valid, p[codes], 0),
            p[0] * is_valid * p[codes],
            jnp.interp(codes, jnp.arange(3.0), p) + jnp.median(codes) + jnp.roll(codes, codes[1]),
            jnp.histogram(codes, jnp.arange(-0.5, 4))[0] + jnp.repeat(codes, abs(codes), total_repeat_length=4),
        ]
        return jnp.stack(results)

    assert not find_missing_elements(use_indexes, PARAMS, np.array([0, -1, 7, 2])).any()


def test_error_names_the_column_and_the_row():
    data = {"y": np.arange(4.0), "region": np.array([0, 1, -1, 2])}
    with pytest.raises(mle.InputError, match=r"row 2.*'region'"):
        find_missing_elements(lambda p, d: jax.ops.segment_sum(d["y"], d["region"], 3) * p, PARAMS, data)
