"""A traced function as a flat list of operations, which can be compared, analysed and run again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from mlejax.core import jax_compat
from mlejax.core.jax_compat import JAX_DIRECTORY, Atom, Equation, Jaxpr, Primitive
from mlejax.core.types import Array
from mlejax.tracing import primitives

INLINED = "<inlined>"  # the caller of an operation from an inlined `jit`, whose name JAX does not record

_MLEJAX_LIBRARIES = tuple(str(Path(__file__).parents[1] / package) for package in ("special", "densities"))
_LIBRARIES = (JAX_DIRECTORY, *_MLEJAX_LIBRARIES)
# The parts of the libraries that hold numerical functions, as opposed to transformations and dispatch.
_FUNCTION_DIRECTORIES = (
    *(str(Path(JAX_DIRECTORY, "_src", part)) for part in ("lax", "nn", "numpy", "ops", "scipy", "third_party")),
    *_MLEJAX_LIBRARIES,
)
_DISPATCH_FUNCTIONS = {"__call__", "meth", "op", "prop", "wrapped", "wrapper"}
# These are smooth, although they are computed with branches.
_SMOOTH_FUNCTIONS = {"betaln", "compute_betaln", "log_softmax", "logsumexp", "ndtr", "softmax"}
# JAX defines the derivatives of these with `defjvps`, which hides where the rule was written.
_DEFJVPS_FUNCTIONS = {"_dawsn", "_hyp1f1", "_hyp2f1", "_logit", "_wofz", "log1mexp", "poch"}


class Op(NamedTuple):
    """One operation on numbered variables."""

    name: str  # the primitive's, or "library <function>" for a function whose derivative rule JAX or mlejax wrote
    primitive: Primitive
    params: dict
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    bodies: tuple[Program, ...]
    settings: tuple  # the parameters that are not bodies, in a form that can be compared
    callers: tuple[str, ...]  # the library functions that it is part of, starting with the one that the user called

    @property
    def caller(self) -> str:
        """The library function that the user's code called; empty for a single primitive such as `jnp.isnan`."""
        return self.callers[0] if self.callers else ""

    @property
    def is_smooth(self) -> bool:
        """Whether the operation, apart from its bodies, is known to be smooth or to be part of a smooth function."""
        if self.is_library or not _SMOOTH_FUNCTIONS.isdisjoint(self.callers):
            return True
        is_rounding = self.name == "convert_element_type" and self.params["new_dtype"] not in (float, complex)
        return self.name in primitives.SMOOTH and not is_rounding

    @property
    def is_custom(self) -> bool:
        """Whether its derivative comes from a rule that the user wrote."""
        return self.name in primitives.CUSTOM_RULES

    @property
    def is_library(self) -> bool:
        return self.name.startswith("library ")

    def bind(self, *operands: Array) -> list[Array]:
        return jax_compat.bind_primitive(self.primitive, self.params, operands)


@dataclass(frozen=True, eq=False)
class Program:
    """Programs that compute the same function of their inputs are the same object, so they key the caches."""

    ops: tuple[Op, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    avals: Sequence[jax.core.ShapedArray]  # the shape and dtype of each variable
    literals: dict[int, Array]

    def get_shape(self, variable: int) -> tuple[int, ...]:
        return self.avals[variable].shape

    @cached_property
    def producers(self) -> dict[int, Op]:
        return {variable: op for op in self.ops for variable in op.outputs}

    @cached_property
    def op_names(self) -> frozenset[str]:
        """The names of the operations that `walk` yields."""
        return frozenset(op.name for op in self.walk())

    def walk(self) -> Iterator[Op]:
        """Yield every operation, at any depth, except those inside a library function with its own derivative rule."""
        for op in self.ops:
            yield op
            if not op.is_library:
                for body in op.bodies:
                    yield from body.walk()

    def find_dependents(self, variables: Iterable[int]) -> set[int]:
        """Return `variables` and all the variables that depend on them."""
        reached = set(variables)
        for op in self.ops:
            if not reached.isdisjoint(op.inputs):
                reached.update(op.outputs)
        return reached

    def run(self, arguments: Sequence[Array], apply: Callable[..., list[Array]] = Op.bind) -> list[Array]:
        """Evaluate the program, with `apply(op, *operands)` giving each operation's results."""
        values = self.literals | dict(zip(self.inputs, arguments, strict=True))
        for op in self.ops:
            values.update(zip(op.outputs, apply(op, *(values[v] for v in op.inputs)), strict=True))
        return [values[v] for v in self.outputs]


class FlattenedTrace(NamedTuple):
    """A program whose inputs are the traced function's arguments, then `requests`, then `constants`."""

    program: Program
    requests: tuple  # the labels of the arrays that the function requested
    constants: tuple[Array, ...]


def get_array_key(array: Array) -> tuple:
    """Return a hashable value that is equal for arrays with the same dtype, shape and elements."""
    array = np.asarray(jax.random.key_data(array) if is_key(array) else array)
    return array.dtype, array.shape, array.tobytes()


def is_key(array: Array) -> bool:
    return isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _get_library_name(params: dict) -> str | None:
    """Return the name of a `custom_jvp` function, if JAX or mlejax wrote both the function and its rule."""
    function, rule = map(jax_compat.get_source, (params["call_jaxpr"], params["jvp_jaxpr_fun"]))
    is_known_rule = function.name in _DEFJVPS_FUNCTIONS or "custom_derivatives" not in rule.location
    if is_known_rule and function.location.startswith(_LIBRARIES) and rule.location.startswith(_LIBRARIES):
        return "library " + function.name.lstrip("_")
    return None


@cache
def _classify_file(filename: str) -> tuple[bool, bool]:
    """Return whether the file is part of a library, and whether it holds numerical functions."""
    return filename.startswith(_LIBRARIES), filename.startswith(_FUNCTION_DIRECTORIES)


def _find_callers(equation: Equation, enclosing_callers: tuple[str, ...]) -> tuple[str, ...]:
    """Return the library functions on the call stack between the user's code and `equation`, outermost first."""
    names: list[str] = []
    for code in jax_compat.get_call_stack(equation):
        is_library, is_function = _classify_file(code.co_filename)
        if not is_library:
            return tuple(reversed(names))
        if is_function and code.co_name not in _DISPATCH_FUNCTIONS:
            names.append(code.co_name)
    return (*enclosing_callers, *reversed(names))


def _build_op(equation: Equation, inputs: tuple[int, ...], outputs: tuple[int, ...], callers: tuple[str, ...]) -> Op:
    name, params, bodies, settings = equation.primitive.name, equation.params, [], []
    if name == "call_hi_primitive":
        name, params = jax_compat.expand_high_level_primitive(equation)
    for label, value in params.items():
        if jaxprs := jax_compat.get_jaxprs(value):
            bodies += [flatten_closed_jaxpr(jaxpr, callers) for jaxpr in jaxprs]
        elif name not in primitives.CUSTOM_RULES:
            settings.append((label, jax_compat.get_parameter_key(value)))
    if name == "custom_jvp_call":
        name = _get_library_name(params) or name
    return Op(name, equation.primitive, equation.params, inputs, outputs, tuple(bodies), tuple(settings), callers)


def build_program(jaxpr: Jaxpr, callers: tuple[str, ...] = ()) -> FlattenedTrace:
    """Inline the calls of `jaxpr` and drop what its results do not need. The program is a new object."""
    avals: list[jax.core.ShapedArray] = []
    literals: dict[int, Array] = {}
    constants, requests, steps = {}, {}, []

    def add_variable(atom: Atom) -> int:
        avals.append(jax_compat.get_aval(atom))
        return len(avals) - 1

    def inline(jaxpr: Jaxpr, arguments: Sequence[int], enclosing_callers: tuple[str, ...]) -> list[int]:
        variables = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            variables[variable] = add_variable(variable)
            constants[variables[variable]] = value

        def get_variable(atom: Atom) -> int:
            if not jax_compat.is_literal(atom):
                return variables[atom]
            (constants if np.ndim(atom.val) else literals)[add_variable(atom)] = atom.val
            return len(avals) - 1

        call_sizes = Counter(map(jax_compat.get_call_id, jaxpr.eqns))
        for equation in jaxpr.eqns:
            name, operands = equation.primitive.name, tuple(map(get_variable, equation.invars))
            callers = _find_callers(equation, enclosing_callers)
            if not callers and call_sizes[jax_compat.get_call_id(equation)] > 1:
                callers = (INLINED,)
            if name in primitives.CALLS:
                results = inline(equation.params.get("jaxpr") or equation.params["call_jaxpr"], operands, callers)
            else:
                results = [add_variable(variable) for variable in equation.outvars]
                if name == "request":
                    requests[results[0]] = equation.params["label"]
                else:
                    steps.append((equation, operands, tuple(results), callers))
            variables.update(zip(equation.outvars, results, strict=True))
        return [*map(get_variable, jaxpr.outvars)]

    arguments = [add_variable(variable) for variable in jaxpr.invars]
    outputs = tuple(inline(jaxpr, arguments, callers))
    live, ops = set(outputs), []
    for equation, operands, results, op_callers in reversed(steps):
        if equation.effects or not live.isdisjoint(results):
            live.update(operands)
            ops.append(_build_op(equation, operands, results, op_callers))
    literals, constants, requests = ({v: d[v] for v in d if v in live} for d in (literals, constants, requests))
    program = Program(tuple(reversed(ops)), (*arguments, *requests, *constants), outputs, avals, literals)
    return FlattenedTrace(program, tuple(requests.values()), tuple(constants.values()))


@dataclass(frozen=True)
class _ProgramKey:
    structure: tuple
    program: Program = field(compare=False)


@lru_cache(maxsize=2048)
def _get_first_program(key: _ProgramKey) -> Program:
    return key.program


def intern_program(program: Program, rules: Hashable = None) -> Program:
    """Return the first program that equals `program`. `rules` identifies the user's derivative rules in it."""
    structure = (
        tuple((op.name, op.inputs, op.outputs, op.bodies, op.settings, op.caller, op.is_smooth) for op in program.ops),
        tuple((v, program.avals[v]) for v in program.inputs),
        tuple((v, get_array_key(value)) for v, value in program.literals.items()),
        program.outputs,
        rules,
    )
    return _get_first_program(_ProgramKey(structure, program))


def flatten_jaxpr(jaxpr: Jaxpr, rules: Hashable = None) -> FlattenedTrace:
    """Return the result of `build_program`, with the program interned."""
    flattened = build_program(jaxpr)
    return flattened._replace(program=intern_program(flattened.program, rules))


def flatten_closed_jaxpr(jaxpr: Jaxpr, callers: tuple[str, ...] = ()) -> Program:
    """Return the interned program of `jaxpr`, with its constants as literals, so that it has the same inputs."""
    program, _, constants = build_program(jaxpr, callers)
    count = len(jaxpr.invars)
    literals = program.literals | dict(zip(program.inputs[count:], constants, strict=True))
    return intern_program(replace(program, inputs=program.inputs[:count], literals=literals))
