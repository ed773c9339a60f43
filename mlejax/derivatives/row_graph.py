"""The arithmetic of one row as a graph of scalars, in which equal expressions are one node."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from numpy.typing import DTypeLike

from mlejax.core.types import Array

ZERO = 0
"""The node of a derivative that is zero by construction. Its product with anything, even NaN, is itself."""

_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "add": lax.add,
    "div": lax.div,
    "mul": lax.mul,
    "neg": lax.neg,
    "select_n": lax.select_n,
    "sub": lax.sub,
}


class UnsupportedError(Exception):
    """The program is not a sum over rows of scalar arithmetic, or has too much of it."""


class Node(NamedTuple):
    """A constant, an element of an input, `function` of other nodes, or the sum of one node over the rows."""

    kind: str
    operands: tuple[int, ...] = ()
    payload: Any = None  # the constant, the element's address, or the settings of `function`
    function: Callable[..., Array] | None = None


class RowGraph:
    """Nodes are numbered in the order of their creation, so each comes after its operands."""

    def __init__(self, row_count: int, max_node_count: int) -> None:
        self.row_count, self._max_node_count = row_count, max_node_count
        self.nodes = [Node("constant", payload=np.float64(0))]
        self._indices: dict[Hashable, int] = {}

    def _add_node(self, key: Hashable, node: Node) -> int:
        if (index := self._indices.setdefault(key, len(self.nodes))) == len(self.nodes):
            if index > self._max_node_count:
                raise UnsupportedError
            self.nodes.append(node)
        return index

    def add_constant(self, value: object, dtype: DTypeLike = float) -> int:
        scalar = np.asarray(value, dtype)[()]
        return self._add_node((scalar.dtype, scalar.tobytes()), Node("constant", payload=scalar))

    def add_input(self, address: Hashable) -> int:
        return self._add_node(("input", address), Node("input", payload=address))

    def add_sum(self, term: int) -> int:
        return ZERO if term == ZERO else self._add_node(("sum", term), Node("sum", (term,)))

    def is_sum(self, index: int) -> bool:
        return self.nodes[index].kind == "sum"

    def get_constant(self, index: int) -> np.generic | None:
        """Return the value of a constant, and None for any other node."""
        return self.nodes[index].payload if self.nodes[index].kind == "constant" else None

    def get_term(self, index: int) -> int:
        """Return the node whose sum over the rows is the node `index`, which is a sum or the same in every row."""
        if self.is_sum(index):
            return self.nodes[index].operands[0]
        if self.get_constant(index) == 0:
            return ZERO
        return self.apply("div", (index, self.add_constant(self.row_count)))

    def _move_into_sum(self, name: str, operands: Sequence[int]) -> int:
        """Apply an operation that is linear in its sums to their terms, so that no arithmetic follows the loop."""
        match name, [*map(self.is_sum, operands)]:
            case ("add" | "sub" | "neg", _):
                terms = [*map(self.get_term, operands)]
            case ("select_n", [False, *_]):
                terms = [operands[0], *map(self.get_term, operands[1:])]
            case ("mul" | "div", [True, False]) | ("mul", [False, True]):
                terms = [self.get_term(index) if self.is_sum(index) else index for index in operands]
            case _:
                raise UnsupportedError
        return self.add_sum(self.apply(name, terms))

    def _simplify(self, name: str, operands: Sequence[int]) -> int | None:
        """Return the result if that is an existing node. Only `ZERO` absorbs: the user's 0 · inf stays NaN."""
        first, last, constants = operands[0], operands[-1], [*map(self.get_constant, operands)]
        if (name in ("mul", "div", "neg") and first == ZERO) or (name == "mul" and last == ZERO):
            return ZERO
        if name == "select_n" and constants[0] is not None:
            return operands[1 + constants[0].item()]
        has_only_zeros = all(constant == 0 for constant in constants[name == "select_n" :])
        if name in ("add", "sub", "select_n") and ZERO in operands and has_only_zeros:
            return ZERO
        identity = {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(name, np.nan)
        if constants[-1] == identity:
            return first
        return last if constants[0] == identity and name in ("add", "mul") else None

    def apply(
        self, name: str, operands: Sequence[int], function: Callable[..., Array] | None = None, settings: Hashable = ()
    ) -> int:
        """Return the node of the primitive `name`, which is `function` unless it is plain arithmetic."""
        name = "add" if name == "add_any" else name
        if name in _ARITHMETIC:
            if (result := self._simplify(name, operands)) is not None:
                return result
            function, settings = _ARITHMETIC[name], ()
        if any(map(self.is_sum, operands)):
            return self._move_into_sum(name, operands)
        operands = tuple(sorted(operands) if name in ("add", "mul") else operands)
        return self._add_node((name, operands, settings), Node("operation", operands, settings, function))

    def sort_ancestors(self, indices: Sequence[int]) -> list[int]:
        """Return `indices` and the nodes that they need, depth first, with each node after its operands."""
        order: dict[int, None] = {}
        stack = [(index, False) for index in reversed(indices)]
        while stack:
            index, has_operands = stack.pop()
            if has_operands:
                order[index] = None
            elif index not in order:
                stack += [(index, True), *((operand, False) for operand in reversed(self.nodes[index].operands))]
        return [*order]

    def count_live_nodes(self, indices: Sequence[int]) -> int:
        """Return the most values, other than constants, that are held while `indices` are computed in order."""
        live, peak = set(indices), 0
        for index in reversed(self.sort_ancestors(indices)):
            peak = max(peak, len(live))
            live.discard(index)
            live.update(operand for operand in self.nodes[index].operands if self.nodes[operand].kind != "constant")
        return peak
