"""Each JAX internal that mlejax uses still behaves as it did."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from mlejax.core import jax_compat


def get_last_equation(f, *arguments):
    return jax.make_jaxpr(f)(*arguments).eqns[-1]


def test_default_options_are_restored_on_exit():
    with jax.numpy_rank_promotion("raise"), jax.enable_x64(False):
        with jax_compat.use_default_options():
            assert (jax.config.jax_numpy_rank_promotion, jax.config.jax_enable_x64) == ("allow", True)
        assert (jax.config.jax_numpy_rank_promotion, jax.config.jax_enable_x64) == ("raise", False)


def test_trace_context_changes_with_an_option():
    context = jax_compat.get_trace_context()
    with jax.numpy_rank_promotion("raise"):
        assert hash(jax_compat.get_trace_context()) != hash(context)


def test_bypassing_the_caches_reads_the_current_closure():
    settings = SimpleNamespace(size=1)
    make_zeros = jax.jit(lambda: jnp.zeros(settings.size))
    jax.eval_shape(make_zeros)
    settings.size = 2
    assert jax.eval_shape(make_zeros).shape == (1,)
    with jax_compat.skip_trace_caches():
        assert jax.eval_shape(make_zeros).shape == (2,)


def test_request_from_a_loop_body_is_added_to_the_outer_trace():
    def add_requested(x):
        request = jax_compat.make_requester()
        return lax.map(lambda row: row + request("label", (), np.dtype(float)), x)

    assert [equation.primitive.name for equation in jax.make_jaxpr(add_requested)(np.ones(2)).eqns] == [
        "request",
        "scan",
    ]


def test_custom_jvp_equation_can_be_bound_again():
    equation = get_last_equation(jax.nn.relu, 1.0)
    assert jax_compat.bind_primitive(equation.primitive, equation.params, (-2.0,)) == [0]
    assert jax_compat.get_source(equation.params["call_jaxpr"]).name == "relu"
    assert jax_compat.get_source(equation.params["jvp_jaxpr_fun"]).location.startswith(jax_compat.JAX_DIRECTORY)


def test_call_stack_ends_at_the_enclosing_jaxpr():
    *_, inner = jax_compat.walk_equations(jax.make_jaxpr(lambda x: jnp.where(x > 0, x, x))(1.0))
    assert jax_compat.get_call_stack(inner)[-1].co_name == "_where"


def test_only_equations_of_one_inlined_call_share_an_id():
    equations = jax.make_jaxpr(lambda x: jnp.isnan(x.sum(keepdims=True) + 1.0))(np.ones(2)).eqns
    first, second, third, _ = map(jax_compat.get_call_id, equations)
    assert first == second != third
    assert [*map(jax_compat.is_literal, equations[2].invars)] == [False, True]


def test_loop_operands_are_counted():
    scan = get_last_equation(
        lambda c, x: lax.scan(lambda s, row: ((s[0] + c * row, s[1] + 1), row), (c, c), x), 1.0, np.ones(2)
    )
    loop = get_last_equation(lambda a, b, c: lax.while_loop(lambda s: s < a, lambda s: s * b + c, a), 1.0, 1.0, 1.0)
    assert jax_compat.count_loop_operands("scan", scan.params) == (1, 2)
    assert jax_compat.count_loop_operands("while", loop.params) == (2, 1)
    assert len(jax_compat.get_jaxprs(scan.params["jaxpr"])) == 1


def test_high_level_primitives_are_expanded():
    root = get_last_equation(lambda t: lax.custom_root(lambda r: r - t, t, lambda f, r: r - f(r), lambda g, y: y), 1.0)
    if root.primitive.name != "call_hi_primitive":
        pytest.skip("custom_root is a high-level primitive from JAX 0.12 on")
    name, params = jax_compat.expand_high_level_primitive(root)
    assert (name, len(params["call_jaxpr"].invars)) == ("custom_root", len(root.invars))
    equations = jax_compat.walk_equations(jax.make_jaxpr(jnp.searchsorted)(np.ones(2), 1.0))
    (search,) = (equation for equation in equations if equation.primitive.name == "call_hi_primitive")
    assert jax_compat.expand_high_level_primitive(search)[0] == "searchsorted"


def test_function_without_its_vjp_rule_has_a_forward_mode():
    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, g: (2 * x * g,))
    jaxpr = jax_compat.replace_equations(jax.make_jaxpr(jax.jit(square))(3.0), lambda e: e.params.get("call_jaxpr"))
    assert jax.jvp(jax.extend.core.jaxpr_as_fun(jaxpr), (3.0,), (1.0,))[1] == [6]


def test_operands_of_an_equation_are_computed():
    assert jax_compat.compute_operands(jax.make_jaxpr(lambda a, b: -a * b)(1.0, 1.0), 1, (2.0, 3.0)) == [-2, 3]


@pytest.mark.parametrize(
    "inspect", [lambda n: n == 30, lambda n: n + 1 != 30, {30: 1}.get, str, lambda n: (n,) == (3,)]
)
def test_inspection_of_a_symbolic_dimension_is_detected(inspect):
    (n,) = jax.export.symbolic_shape("n")
    with jax_compat.reject_dimension_inspection(n):
        jax.eval_shape(lambda x: x + jnp.ones(x.shape), jax.ShapeDtypeStruct((n,), float))
    with pytest.raises(TypeError, match="inspected"), jax_compat.reject_dimension_inspection(n):
        inspect(n)
