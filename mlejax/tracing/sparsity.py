"""Which random or absorbed effects each element of a program's results reads.

A variable's dependencies are a Boolean sparse matrix with a row for each of its elements and a column for each
effect. They follow the program operation by operation, with the values of the data for indices. An effect that
reaches an operation without a rule, or one that mixes too many effects, is marked dense: it is then assumed to
interact with every other effect, which is always correct.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache, partial, reduce

import jax
import numpy as np
from jax import lax
from scipy.sparse import csr_array, eye_array, kron, vstack

from mlejax.core.jax_compat import count_loop_operands
from mlejax.core.types import Array, HostArray
from mlejax.tracing import primitives
from mlejax.tracing.program import Op, Program, flatten_closed_jaxpr

type Dependencies = csr_array | None  # None where no element reads an effect
type Constant = Callable[[], Array] | None  # returns a value that depends on no parameter; None for other values

MAX_EFFECTS_PER_ELEMENT = 64  # second derivatives cost the square of this count for each element
MAX_SHARED_EFFECTS = 3  # more effects than this that all elements read, as in `X @ beta`, cost less as dense effects
MAX_SCAN_LAG = 8  # in iterations; a carry that remembers effects for longer makes them dense


def find_dependencies(
    program: Program, dependencies: Sequence[Dependencies], arrays: Sequence[Array | None], is_dense: HostArray
) -> list[Dependencies]:
    """Return the dependencies of each result of `program`, and mark the dense effects in `is_dense`.

    Args:
        dependencies: Those of each input.
        arrays: The value of each input, or None for one that depends on a parameter.
        is_dense: One flag for each effect; updated in place. A result may omit the effects that are marked.
    """
    constants = [None if array is None else (lambda array=array: array) for array in arrays]
    return _Analysis(program, dependencies, constants, is_dense).run()


def _compute_union(operands: Iterable[Dependencies]) -> Dependencies:
    """Return the union of dependencies of equal shape; an operand itself if it contains the others."""
    distinct = [*{id(operand): operand for operand in operands if operand is not None}.values()]
    if not distinct:
        return None
    union = reduce(csr_array.__add__, distinct)
    return next((operand for operand in distinct if operand.nnz == union.nnz), union)


def _select(dependencies: Dependencies, elements: Array) -> Dependencies:
    """Return the rows `elements`, flattened; an index outside the matrix gives an empty row."""
    if dependencies is None:
        return None
    elements, (row_count, effect_count) = np.ravel(elements), dependencies.shape
    is_inside = (elements >= 0) & (elements < row_count)
    if is_inside.all():
        return dependencies[elements]
    padded = vstack([dependencies, csr_array((1, effect_count), dtype=bool)], format="csr")
    return padded[np.where(is_inside, elements, row_count)]


def _merge(dependencies: Dependencies, groups: Array, group_count: int) -> Dependencies:
    """Return the union of the rows in each group; a row whose group is out of range is omitted."""
    if dependencies is None:
        return None
    entries = dependencies.tocoo()
    rows = np.ravel(groups)[entries.row]
    is_inside = (rows >= 0) & (rows < group_count)
    indices = rows[is_inside], entries.col[is_inside]
    return csr_array((entries.data[is_inside], indices), shape=(group_count, dependencies.shape[1]))


def _make_element_indices(shape: Sequence[int], first: int = 0) -> HostArray:
    return np.arange(first, first + math.prod(shape), dtype=np.int32).reshape(shape)


def _broadcast(dependencies: Dependencies, shape: Sequence[int], result_shape: Sequence[int]) -> Dependencies:
    if dependencies is None or math.prod(shape) == math.prod(result_shape):
        return dependencies
    return _select(dependencies, np.broadcast_to(_make_element_indices(shape), result_shape))


def _get_result(evaluate: Callable[[], Sequence[Array]], index: int) -> Array:
    return evaluate()[index]


class _Analysis:
    """The dependencies and the constant values of one program's variables."""

    def __init__(
        self, program: Program, dependencies: Sequence[Dependencies], constants: Sequence[Constant], is_dense: HostArray
    ) -> None:
        self.program, self.is_dense = program, is_dense
        self.dependencies = dict(zip(program.inputs, dependencies, strict=True))
        self.constants = dict(zip(program.inputs, constants, strict=True))
        self.constants |= {variable: (lambda value=value: value) for variable, value in program.literals.items()}

    def run(self) -> list[Dependencies]:
        for op in self.program.ops:
            operands = [self.dependencies.get(variable) for variable in op.inputs]
            if any(operand is not None for operand in operands):
                results = self.apply_rule(op, operands)
                if results is None:
                    self.mark_dense(*operands)
                else:
                    self.dependencies.update(zip(op.outputs, map(self.limit_width, results), strict=True))
            elif all(constants := [self.constants.get(variable) for variable in op.inputs]):
                evaluate = cache(lambda op=op, constants=constants: op.bind(*(constant() for constant in constants)))
                for index, variable in enumerate(op.outputs):
                    self.constants[variable] = partial(_get_result, evaluate, index)
        return [self.dependencies.get(variable) for variable in self.program.outputs]

    def get_constant(self, variable: int) -> Array | None:
        constant = self.constants.get(variable)
        return constant and constant()

    def is_index(self, variable: int) -> bool:
        """Return whether the variable holds integers of the data, which may select effects."""
        return self.constants.get(variable) is not None and self.program.avals[variable].dtype.kind in "iu"

    def mark_dense(self, *operands: Dependencies) -> None:
        for operand in operands:
            if operand is not None:
                self.is_dense[operand.indices] = True

    def limit_width(self, dependencies: Dependencies) -> Dependencies:
        """Return `dependencies`, or None after marking its effects dense if an element reads too many of them."""
        if dependencies is None or not dependencies.nnz:
            return None
        if np.diff(dependencies.indptr).max() > MAX_EFFECTS_PER_ELEMENT:
            self.mark_dense(dependencies)
            return None
        return dependencies

    def merge_axes(self, variable: int, axes: Iterable[int]) -> tuple[Dependencies, list[int]]:
        """Return the union of a variable's dependencies along `axes`, and its shape, with length 1 on those axes."""
        shape, dependencies, axes = self.program.get_shape(variable), self.dependencies.get(variable), set(axes)
        mixed_shape = [1 if axis in axes else length for axis, length in enumerate(shape)]
        groups = np.broadcast_to(_make_element_indices(mixed_shape), shape)
        return self.limit_width(_merge(dependencies, groups, math.prod(mixed_shape))), mixed_shape

    def apply_rule(self, op: Op, operands: list[Dependencies]) -> list[Dependencies] | None:
        """Return the dependencies of each result of `op`, or None if it has no rule."""
        first, parameters, shape = op.inputs[0], op.params, self.program.get_shape(op.outputs[0])
        shapes = [self.program.get_shape(variable) for variable in op.inputs]
        if op.name == "select_n":
            return [self.follow_select(op, [_broadcast(*pair, shape) for pair in zip(operands, shapes, strict=True)])]
        if op.name in primitives.ELEMENTWISE or (op.name == "bitcast_convert_type" and shapes[0] == shape):
            return [_compute_union(_broadcast(*pair, shape) for pair in zip(operands, shapes, strict=True))]
        if op.name == "broadcast_in_dim" and sorted(axes := parameters["broadcast_dimensions"]) == [*axes]:
            lengths = dict(zip(axes, shapes[0], strict=True))
            return [_broadcast(operands[0], [lengths.get(axis, 1) for axis in range(len(shape))], shape)]
        if op.name in primitives.REARRANGEMENTS:
            return self.follow_rearrangement(op, len(op.inputs), [])
        if op.name in primitives.REDUCTIONS:
            return [self.merge_axes(first, parameters["axes"])[0]]
        if op.name in primitives.CUMULATIVE:
            return [_broadcast(*self.merge_axes(first, [parameters["axis"]]), shape)]
        if op.is_library or op.name in ("custom_jvp_call", "custom_vjp_call"):
            return self.follow_body(op.bodies[0], op.inputs)
        match op.name:
            case "gather" | "dynamic_slice" | "dynamic_update_slice":
                count = 1 + (op.name == "dynamic_update_slice")
                indices = [self.get_constant(variable) for variable in op.inputs[count:]]
                if all(index is not None for index in indices):
                    return self.follow_rearrangement(op, count, indices)
                if op.name == "gather":  # the indices depend on a leaf, as in a table lookup
                    numbers = parameters["dimension_numbers"]
                    mixed = _broadcast(*self.merge_axes(first, numbers.start_index_map), shapes[0])
                    from_operand = _select(mixed, _gather_elements(op, shapes[0], np.zeros(shapes[1], np.int32)))
                    index_shape = [1 if axis in numbers.offset_dims else length for axis, length in enumerate(shape)]
                    from_indices = _broadcast(
                        self.merge_axes(op.inputs[1], [len(shapes[1]) - 1])[0], index_shape, shape
                    )
                    return [_compute_union([from_operand, from_indices])]
            case "searchsorted" if operands[0] is None and shapes[1] == shape:
                return operands[1:]
            case name if name in primitives.SCATTERS:
                if (scatter_indices := self.get_constant(op.inputs[1])) is not None:
                    updates = _merge(operands[2], _find_scatter_targets(op, shapes, scatter_indices), math.prod(shape))
                    return [_compute_union([operands[0], updates])]
            case "dot_general":
                return [_compute_union(self.follow_product(op, side) for side in (0, 1))]
            case "cholesky":
                return [_broadcast(*self.merge_axes(first, [len(shape) - 2, len(shape) - 1]), shape)]
            case "triangular_solve":
                matrix = self.merge_axes(first, [len(shape) - 2, len(shape) - 1])
                right_side = self.merge_axes(op.inputs[1], [len(shape) - 1 - parameters["left_side"]])
                return [_compute_union([_broadcast(*matrix, shape), _broadcast(*right_side, shape)])]
            case "custom_linear_solve":
                lengths = parameters["const_lengths"]
                if all(operand is None for operand in operands[: sum(lengths)]):
                    solve_inputs = op.inputs[lengths.matvec + lengths.vecmat :][: lengths.solve]
                    return self.follow_body(
                        flatten_closed_jaxpr(parameters["jaxprs"].solve), solve_inputs + op.inputs[sum(lengths) :]
                    )
            case "cond" if operands[0] is None:
                branches = [self.follow_body(body, op.inputs[1:]) for body in op.bodies]
                return [_compute_union(results) for results in zip(*branches, strict=True)]
            case "scan":
                return self.follow_scan(op, operands)
        return None

    def follow_body(self, body: Program, inputs: Sequence[int]) -> list[Dependencies]:
        dependencies, constants = ([table.get(v) for v in inputs] for table in (self.dependencies, self.constants))
        return _Analysis(body, dependencies, constants, self.is_dense).run()

    def follow_select(self, op: Op, operands: list[Dependencies]) -> Dependencies:
        """An element that the data select reads only the effects of its own case."""
        cases = operands[1:]
        if all(case is cases[0] for case in cases) or (choices := self.get_constant(op.inputs[0])) is None:
            return _compute_union(operands)
        choices = np.broadcast_to(choices, self.program.get_shape(op.outputs[0])).ravel()
        elements = np.arange(len(choices))
        return _compute_union(
            _select(case, np.where(choices == index, elements, -1)) for index, case in enumerate(cases)
        )

    def follow_rearrangement(self, op: Op, operand_count: int, indices: list[Array]) -> list[Dependencies]:
        """Apply an operation that only moves elements to the numbers of its operands' elements."""
        variables = op.inputs[:operand_count]
        shapes = [self.program.get_shape(variable) for variable in variables]
        operands = [self.dependencies.get(variable) for variable in variables]
        if op.name == "squeeze" or (op.name == "reshape" and op.params["dimensions"] is None):
            return operands[:1]
        if op.name == "gather":
            return [_select(operands[0], _gather_elements(op, shapes[0], indices[0]))]
        sizes = [math.prod(shape) for shape in shapes]
        empty = lambda size: csr_array((size, len(self.is_dense)), dtype=bool)  # noqa: E731
        blocks = [empty(size) if operand is None else operand for operand, size in zip(operands, sizes, strict=True)]
        stacked = vstack(blocks, format="csr")
        numbers = map(_make_element_indices, shapes, np.cumsum([0, *sizes]))
        return [_select(stacked, elements) for elements in op.bind(*numbers, *indices)]

    def follow_product(self, op: Op, side: int) -> Dependencies:
        """Return the dependencies that a `dot_general` takes from the operand `side`."""
        variable, other = op.inputs[side], op.inputs[1 - side]
        if (dependencies := self.dependencies.get(variable)) is None:
            return None
        contracted, batched = op.params["dimension_numbers"]
        shape, result_shape = self.program.get_shape(variable), self.program.get_shape(op.outputs[0])
        free = [axis for axis in range(len(shape)) if axis not in (*contracted[side], *batched[side])]
        length = math.prod(shape[axis] for axis in contracted[side])
        if length > MAX_EFFECTS_PER_ELEMENT and not batched[0] and (matrix := self.get_constant(other)) is not None:
            # A long product with a matrix of the data, such as dummy variables, reads only its nonzero entries.
            axes = contracted[1 - side]
            is_nonzero = np.moveaxis(np.asarray(matrix != 0), axes, range(-len(axes), 0)).reshape(-1, length)
            if is_nonzero.sum(1).max() <= MAX_EFFECTS_PER_ELEMENT:
                factors = [csr_array(is_nonzero), eye_array(math.prod(shape) // length, dtype=bool)]
                order = [*free, *contracted[side]] if side == 0 else [*contracted[side], *free]
                elements = _select(dependencies, _make_element_indices(shape).transpose(order))
                return csr_array(kron(*(factors if side else factors[::-1])), dtype=bool) @ elements
        mixed, mixed_shape = self.merge_axes(variable, contracted[side])
        if mixed is not None and mixed.shape[0] == 1 and mixed.nnz > MAX_SHARED_EFFECTS:
            self.mark_dense(mixed)
            return None
        # The result's axes are the batch axes, then the free axes of each operand in turn.
        other_axis_count = len(result_shape) - len(batched[side]) - len(free)
        first_other_axis = len(batched[side]) + (len(free) if side == 0 else 0)
        elements = _make_element_indices(mixed_shape).transpose([*batched[side], *free, *contracted[side]])
        elements = elements.reshape(elements.shape[: len(batched[side]) + len(free)])
        elements = np.expand_dims(elements, tuple(range(first_other_axis, first_other_axis + other_axis_count)))
        return _select(mixed, np.broadcast_to(elements, result_shape))

    def follow_scan(self, op: Op, operands: list[Dependencies]) -> list[Dependencies] | None:
        """Analyse all iterations at once, and repeat until the dependencies of the carry stop growing."""
        body, (shared_count, carry_count) = op.bodies[0], count_loop_operands(op.name, op.params)
        carry, sliced = slice(shared_count, shared_count + carry_count), slice(shared_count + carry_count, None)
        constants = [self.constants.get(variable) for variable in op.inputs]
        constants[carry] = [None] * carry_count
        length = op.params["length"]
        step, last = (1, 0) if op.params["reverse"] else (-1, length - 1)
        if all(operand is None for operand in operands[sliced]) and not any(map(self.is_index, op.inputs[sliced])):
            length, step, last = 1, 0, 0  # one iteration that feeds itself stands for all
            constants[sliced] = [None] * len(constants[sliced])
        iterations = _map_iterations(body, shared_count, length)
        numbers = [_make_element_indices(iterations.get_shape(variable)) for variable in iterations.inputs[carry]]
        operands[carry] = [_broadcast(a, n.shape[1:], n.shape) for a, n in zip(operands[carry], numbers, strict=True)]
        for _ in range(MAX_SCAN_LAG):
            results = _Analysis(iterations, operands, constants, self.is_dense).run()
            previous = [_select(a, n + step * n[0].size) for a, n in zip(results, numbers, strict=False)]
            grown = [_compute_union(pair) for pair in zip(operands[carry], previous, strict=True)]
            if all(new is old for new, old in zip(grown, operands[carry], strict=True)):
                stacked = [*zip(results, iterations.outputs, op.outputs, strict=True)][carry_count:]
                return [_select(a, n[last]) for a, n in zip(results, numbers, strict=False)] + [
                    _broadcast(a, iterations.get_shape(inner), self.program.get_shape(outer))
                    for a, inner, outer in stacked
                ]
            operands[carry] = grown
        return None


@lru_cache(maxsize=64)
def _map_iterations(body: Program, shared_count: int, length: int) -> Program:
    """Return a loop's body mapped over `length` independent iterations, which share its first inputs."""
    axes = [None] * shared_count + [0] * (len(body.inputs) - shared_count)
    inputs = [
        jax.ShapeDtypeStruct((length,) * (axis == 0) + body.get_shape(variable), body.avals[variable].dtype)
        for axis, variable in zip(axes, body.inputs, strict=True)
    ]
    return flatten_closed_jaxpr(jax.make_jaxpr(jax.vmap(lambda *a: body.run(a), axes, axis_size=length))(*inputs))


def _gather_elements(op: Op, shape: Sequence[int], indices: Array) -> Array:
    """Return the number of the operand's element that each element of a gather's result reads, or -1 for none."""
    parameters = op.params
    numbers, sizes, mode = parameters["dimension_numbers"], parameters["slice_sizes"], parameters["mode"]
    return lax.gather(_make_element_indices(shape), indices, numbers, sizes, mode=mode, fill_value=-1)


def _find_scatter_targets(op: Op, shapes: list[tuple[int, ...]], indices: Array) -> HostArray:
    """Return the number of the operand's element that each update of a scatter changes, or -1 for none."""

    def add_updates(updates: jax.Array) -> jax.Array:
        zeros = np.zeros(shapes[0])
        return lax.scatter_add(zeros, indices, updates, op.params["dimension_numbers"], mode=op.params["mode"])

    (targets,) = jax.vjp(add_updates, np.zeros(shapes[2]))[1](_make_element_indices(shapes[0]) + 1.0)
    return np.asarray(targets).astype(np.int64) - 1
