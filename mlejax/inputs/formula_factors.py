"""Static analysis of the factors of a formula, such as `age` or `I(age > 40)`."""

import ast
from collections.abc import Collection, Iterator
from typing import NamedTuple

from formulaic.parser.types import Factor
from formulaic.utils.code import sanitize_variable_names

# A factor that applies one of these functions to a variable handles that variable's missing values itself.
_NULL_TESTS = frozenset(
    "isna isnan isnull notna notnull isfinite fillna nan_to_num ffill bfill interpolate combine_first".split()
)
# These return NaN wherever their argument is NaN.
_ELEMENTWISE_FUNCTIONS = frozenset("I abs exp expm1 log log1p log2 log10 sqrt".split())
_POWER_FUNCTIONS = frozenset("multiply poly power square".split())

AS_NUMBER, AS_FLOAT, AS_LABEL = "number", "float", "label"


class FormulaFactor(NamedTuple):
    """A factor as Python code in which each variable has a generated identifier."""

    code: str
    bindings: dict[str, tuple[str, str]]  # for each identifier, the variable and how it is converted
    null_checks: dict[str, str]  # parts of the code whose null makes the row missing, by their text in the formula

    @property
    def variable_names(self) -> set[str]:
        """The variables that the factor reads."""
        return {name for name, _ in self.bindings.values()}


def _get_function_name(node: ast.AST) -> str | None:
    return getattr(node.func, "id", None) or getattr(node.func, "attr", None) if isinstance(node, ast.Call) else None


class _NameResolver(ast.NodeTransformer):
    """Replaces `Q("name")` and each alias of a name in backticks by a node that holds the name itself."""

    def __init__(self, aliases: dict[str, str]) -> None:
        self._aliases = aliases

    def visit_Name(self, node: ast.Name) -> ast.Name:
        return ast.Name(self._aliases.get(node.id, node.id))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                return ast.Name(name)
        return self.generic_visit(node)


def parse_factor(factor: Factor) -> ast.expr:
    """Return the syntax tree of `factor`. The `id` of a name may be any string."""
    if factor.eval_method is Factor.EvalMethod.LOOKUP:
        return ast.Name(factor.expr)
    aliases: dict[str, str] = {}
    code = sanitize_variable_names(factor.expr, {}, aliases, template="_quoted_{}")
    return _NameResolver(aliases).visit(ast.parse(code, mode="eval").body)


def find_names(tree: ast.AST) -> set[str]:
    """Return every name in `tree`."""
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _find_null_checks(node: ast.AST, is_propagated: bool) -> Iterator[ast.AST]:
    """Yield the parts of `node` in which a null could give a number, as `x` does in `x > 0`.

    `is_propagated` says whether a NaN in `node` makes the factor NaN wherever the factor depends on it.
    """
    function_name = _get_function_name(node)
    if not is_propagated and (isinstance(node, ast.Name) or function_name == "lag"):
        yield node
    elif isinstance(node, ast.Call) and function_name == "where" and len(node.args) == 3:
        for index, argument in enumerate(node.args):
            yield from _find_null_checks(argument, is_propagated and index > 0)
    elif function_name not in _NULL_TESTS:
        is_elementwise = isinstance(node, ast.BinOp | ast.UnaryOp) or function_name in {"lag", *_ELEMENTWISE_FUNCTIONS}
        for child in ast.iter_child_nodes(node):
            yield from _find_null_checks(child, is_propagated and is_elementwise)
            if isinstance(node, ast.Compare) and isinstance(child, ast.Call | ast.BinOp):
                yield child  # it may create a NaN, as log(-1) does


def _find_usages(node: ast.AST, usage: str, is_numeric: bool) -> Iterator[tuple[ast.Name, str]]:
    """Yield each name in `node` with its conversion: to float where int64 could overflow, and none inside `C`."""
    if isinstance(node, ast.Name):
        yield node, usage
        return
    function_name, operator = _get_function_name(node), getattr(node, "op", None)
    if function_name == "C":
        usage, is_numeric = AS_LABEL, False
    elif is_numeric and (isinstance(operator, ast.Mult | ast.Pow) or function_name in _POWER_FUNCTIONS):
        usage = AS_FLOAT
    elif usage == AS_LABEL or not (isinstance(operator, ast.Add | ast.Sub | ast.USub) or function_name in ("I", "abs")):
        usage = AS_NUMBER
    for child in ast.iter_child_nodes(node):
        yield from _find_usages(child, usage, is_numeric)


def compile_factor(tree: ast.expr, variable_names: Collection[str]) -> FormulaFactor:
    """Return the factor of `tree`, whose names are replaced in place if they are among `variable_names`."""
    null_tests = [node for node in ast.walk(tree) if _get_function_name(node) in _NULL_TESTS]
    tested_names = set[str]().union(*map(find_names, null_tests))
    checked_nodes = {
        ast.unparse(node): node
        for node in _find_null_checks(tree, is_propagated=True)
        if (names := find_names(node).intersection(variable_names)) and names.isdisjoint(tested_names)
    }
    bindings = {}
    for node, usage in list(_find_usages(tree, AS_NUMBER, is_numeric=True)):
        if node.id in variable_names:
            name, node.id = node.id, f"_{usage}_{node.id.encode().hex()}"
            bindings[node.id] = name, usage
    return FormulaFactor(ast.unparse(tree), bindings, {text: ast.unparse(node) for text, node in checked_nodes.items()})
