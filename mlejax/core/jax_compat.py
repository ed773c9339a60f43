"""The one module that uses JAX's internals, and the JAX options under which mlejax runs.

Each function has a test in tests/core/test_jax_compat.py, which fails when a JAX release changes what it relies on.
"""

import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial, wraps
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import TYPE_CHECKING, NamedTuple, cast

import jax
import numpy as np
from jax._src import config as jax_config
from jax._src import core as jax_core
from jax.extend import core

from mlejax.core.errors import InputError

if TYPE_CHECKING:
    from typing import TypeIs

type Atom = core.Var | core.Literal

type Jaxpr = core.Jaxpr
type Equation = core.JaxprEqn
type Primitive = core.Primitive

JAX_DIRECTORY = str(Path(jax.__file__).parent)

# The options that could change a result or interrupt a fit, with the values that mlejax is written for.
_DEFAULT_OPTIONS = (
    (jax_config.enable_x64, True),
    (jax_config.numpy_rank_promotion, "allow"),
    (jax_config.numpy_dtype_promotion, jax_config.NumpyDtypePromotion.STANDARD),
    (jax_config.default_matmul_precision, None),
    (jax_config.debug_nans, False),
    (jax_config.debug_infs, False),
    (jax_config.disable_jit, False),
    (jax_config.check_tracer_leaks, False),
    (jax_config.debug_key_reuse, False),
    (jax_config.no_tracing, False),
)
_TRANSFER_GUARDS = (
    jax_config.transfer_guard_host_to_device,
    jax_config.transfer_guard_device_to_device,
    jax_config.transfer_guard_device_to_host,
)
_cache_generation = jax.make_user_context()  # part of the key of each of JAX's caches

# A placeholder for an array that a function reads while it is traced; it becomes an input of the program.
_request_p = core.Primitive("request")
_request_p.def_abstract_eval(lambda *, label, shape, dtype: jax.core.ShapedArray(shape, dtype))


@contextmanager
def use_default_options() -> Iterator[None]:
    """Run a block in 64-bit mode, and with JAX's defaults for the other options that affect a fit."""
    if not jax_config.enable_x64.value and is_tracing():  # it is compiled after the block has ended
        raise InputError("JAX's 64-bit mode is off; inside jit, vmap or grad, mlejax needs jax_enable_x64.")
    contexts = [option(default) for option, default in _DEFAULT_OPTIONS if option.value != default]
    contexts += [guard("allow") for guard in _TRANSFER_GUARDS if guard.value not in (None, "allow")]
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


def apply_default_options[Target](target: Target) -> Target:
    """Decorate a public function, or each public method and property of a class, with `use_default_options`."""
    if isinstance(target, type):
        for name, member in [*vars(target).items()]:
            if not name.startswith("_"):
                setattr(target, name, apply_default_options(member))
    elif isinstance(target, property):
        return cast(Target, target.getter(apply_default_options(target.fget)))  # type: ignore[arg-type]
    elif isinstance(target, cached_property):
        target.func = apply_default_options(target.func)
    elif isinstance(target, FunctionType):

        @wraps(target)
        def call_with_default_options(*arguments: object, **keywords: object) -> object:
            with use_default_options():
                return target(*arguments, **keywords)

        return cast(Target, call_with_default_options)
    return target


def is_tracing() -> bool:
    """Return whether this thread is inside `jit`, `vmap` or another transformation."""
    return not jax_core.trace_state_clean()


def get_trace_context() -> Hashable:
    """Return the values of all JAX options that can change the result of tracing."""
    return jax_config.trace_context()


def skip_trace_caches() -> AbstractContextManager:
    """Return a context in which JAX traces loop bodies and jitted functions again, with their current closures."""
    return _cache_generation(object())


def make_requester() -> Callable[[Hashable, tuple[int, ...], np.dtype], jax.Array]:
    """Return `request(label, shape, dtype)`, which adds an input to the current trace, even from a nested one."""
    with core.take_current_trace() as outermost_trace:
        pass

    def add_input(label: Hashable, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
        with core.set_current_trace(outermost_trace):
            return _request_p.bind(label=label, shape=shape, dtype=dtype)

    return add_input


def is_literal(atom: object) -> "TypeIs[core.Literal]":
    return isinstance(atom, core.Literal)


def get_aval(atom: Atom) -> jax.core.ShapedArray:
    """Return the shape and dtype of an operand or result. JAX annotates them with a base class that has neither."""
    return cast(jax.core.ShapedArray, atom.aval)


def bind_primitive(primitive: Primitive, params: dict, operands: tuple) -> list[jax.Array]:
    """Apply a primitive with the `params` of an equation, and return the list of its results."""
    result = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(result) if primitive.multiple_results else [result]


class Source(NamedTuple):
    """The Python function that a jaxpr or a derivative rule comes from."""

    name: str
    location: str  # the file and the line


def get_source(traced: Jaxpr) -> Source:
    name, _, location = traced.debug_info.func_src_info.partition(" at ")
    return Source(name, location)


def get_call_stack(equation: Equation) -> list[CodeType]:
    """Return the code of the frames that created `equation`, from the innermost to the enclosing jaxpr's function."""
    traceback = equation.source_info.traceback
    return traceback.raw_frames()[0] if traceback else []


def get_call_id(equation: Equation) -> int:
    """Return a number that the equations of one inlined `jit` call share. Their call stacks omit that function."""
    return id(equation.source_info.traceback)


def get_jaxprs(value: object) -> list[Jaxpr]:
    """Return the jaxprs in one parameter of an equation."""
    return [item for item in (value if isinstance(value, tuple) else [value]) if isinstance(item, core.Jaxpr)]


def get_parameter_key(value: Hashable) -> Hashable:
    """Return a value that is equal for two parameters of equations if they have the same effect on the results."""
    code = getattr(getattr(value, "callback_func", None), "__code__", None)
    if code and Path(code.co_filename).match("equinox/_errors.py"):  # a new closure at each trace, which only raises
        return code
    return "nan" if isinstance(value, float | np.floating) and value != value else value


def walk_equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Yield every equation of `jaxpr` and of its sub-jaxprs."""
    for equation in jaxpr.eqns:
        yield equation
        for body in core.jaxprs_in_params(equation.params):
            yield from walk_equations(body)


def expand_high_level_primitive(equation: Equation) -> tuple[str, dict]:
    """Return the name and the parameters of a `call_hi_primitive` equation, whose own `params` are opaque."""
    instance = equation.params["_prim"]
    if (name := type(instance).__name__) == "SearchSorted":
        return "searchsorted", instance.params
    expand = partial(equation.primitive.to_lojax, _prim=instance)
    body = jax.make_jaxpr(expand)(*(operand.aval for operand in equation.invars))
    return "custom_root" if name == "CustomRoot" else "call_hi_primitive", {"call_jaxpr": body}


def replace_equations(jaxpr: Jaxpr, get_replacement: Callable[[Equation], Jaxpr | None]) -> Jaxpr:
    """Return `jaxpr` with each equation, at any depth, replaced by a call of `get_replacement(equation)`, if any."""

    def rewrite_param(value: object) -> object:
        if isinstance(value, core.Jaxpr):
            return replace_equations(value, get_replacement)
        return tuple(map(rewrite_param, value)) if type(value) is tuple else value

    def rewrite_equation(equation: Equation) -> Equation:
        if replacement := get_replacement(equation):
            return equation.replace(primitive=jax_core.eval_jaxpr_p, params={"call_jaxpr": rewrite_param(replacement)})
        return equation.replace(params={label: rewrite_param(value) for label, value in equation.params.items()})

    return jaxpr.replace(eqns=[*map(rewrite_equation, jaxpr.eqns)])


def compute_operands(jaxpr: Jaxpr, index: int, arguments: Sequence[jax.Array]) -> list[jax.Array]:
    """Run `jaxpr` as far as the equation at `index`, and return that equation's operands."""
    return core.jaxpr_as_fun(jaxpr.replace(eqns=jaxpr.eqns[:index], outvars=jaxpr.eqns[index].invars))(*arguments)


@contextmanager
def reject_dimension_inspection(dimension: object) -> Iterator[None]:
    """Raise TypeError if the user's code tests a symbolic dimension for equality, hashes it or formats it.

    JAX answers `dimension == 30` with False. Every other use that needs the value, such as `len` or `<`, raises.
    """
    methods = [getattr(type(dimension), name) for name in ("__eq__", "__ne__", "__hash__", "__str__", "__repr__")]
    codes, inspections = {method.__code__ for method in methods}, []

    def record_call(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code in codes and frame.f_back:
            inspections.append(frame.f_back.f_code.co_filename)

    previous_profiler = sys.getprofile()
    sys.setprofile(record_call)
    try:
        yield
    finally:
        sys.setprofile(previous_profiler if callable(previous_profiler) else None)
    if not all(
        filename.startswith((JAX_DIRECTORY, str(Path(__file__).parents[1]) + os.sep, "<string>"))
        for filename in inspections
    ):
        raise TypeError("A symbolic dimension was inspected.")


def count_loop_operands(name: str, params: dict) -> tuple[int, int]:
    """Return how many leading inputs of a `scan` or `while` body are constants, and how many after them are carried."""
    if name == "while":
        return params["body_nconsts"], len(params["body_jaxpr"].outvars)
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)
