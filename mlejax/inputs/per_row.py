"""`mle.per_row`."""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping

import jax

from mlejax.core.errors import InputError
from mlejax.core.types import Data, Loglik, Params
from mlejax.inputs.lazy_dict import UnknownColumnError

_MAX_NODE_COUNT = 100  # an array up to this length that follows longer columns is taken for quadrature nodes


def _map_rows(function: Callable[[Data], jax.Array], data: Data, row_count: int, out_axis: int | None) -> jax.Array:
    """Apply `function` to each row of the arrays in `data` that have `row_count` rows."""
    leaves, structure = jax.tree.flatten(data)
    columns = {index: leaf for index, leaf in enumerate(leaves) if getattr(leaf, "shape", ())[:1] == (row_count,)}

    def evaluate_row(row: dict[int, jax.Array]) -> jax.Array:
        return function(jax.tree.unflatten(structure, (dict(enumerate(leaves)) | row).values()))

    return jax.vmap(evaluate_row, out_axes=out_axis)(columns)


def _choose_row_count(function: Callable[[Data], jax.Array], data: Data, lengths: list[int]) -> int:
    """Return the one of `lengths` that is the number of rows, or the first if none gives a scalar for each row."""

    def get_result_shape(length: int, out_axis: int | None) -> tuple[int, ...] | None:
        try:
            return jax.eval_shape(lambda: _map_rows(function, data, length, out_axis)).shape
        except (TypeError, ValueError, IndexError):
            return None

    # `out_axis=None` fails exactly if the result depends on the mapped arrays.
    candidates = [n for n in lengths if get_result_shape(n, 0) == (n,) and get_result_shape(n, None) is None]
    row_count, *other_lengths = candidates or lengths[:1]
    if other_lengths and max(other_lengths) > min(row_count, _MAX_NODE_COUNT):
        raise InputError(
            f"per_row cannot tell whether the rows are the arrays of length {row_count} or of length "
            f"{max(other_lengths)}. Name the entries that are not columns, as in per_row(f, shared=['draws'])."
        )
    return row_count


def per_row(f: Loglik, *, shared: Collection[Hashable] = ()) -> Loglik:
    """Turn the log-likelihood of one observation into a function of whole columns.

    An array whose length differs from the columns' reaches `f` whole. If `f` returns a scalar for the rows of either
    of two lengths, the rows are the arrays that come first in the data, provided that the others are shorter and have
    at most 100 entries, as quadrature nodes do. Use `shared` to say which is which.

    Args:
        f: `f(params, row)`, which returns a scalar. `row` has the structure of the data.
        shared: The names of entries that every row receives whole, whatever their length.

    Returns:
        `loglik(params, data)`, which returns one value for each row.

    Raises:
        InputError: When `loglik` is called, if `f` does not return a scalar or the rows are ambiguous.

    Example:
        `per_row(lambda p, row: jnp.log(norm.pdf(row["y"], p + row["draws"]).mean()), shared=["draws"])`
    """
    shared_names = (shared,) if isinstance(shared, str) else tuple(shared)

    @functools.wraps(f)
    def compute_loglik(params: Params, data: Data) -> jax.Array:
        for name in shared_names:
            if not isinstance(data, Mapping) or name not in data:
                raise UnknownColumnError(name, data if isinstance(data, Mapping) else ())
        shared_entries = {name: data[name] for name in shared_names}
        columns = data | dict.fromkeys(shared_names) if shared_names else data
        shapes = [leaf.shape for leaf in jax.tree.leaves(columns) if getattr(leaf, "ndim", 0)]
        if not shapes:
            raise InputError("per_row needs data with at least one column.")

        def evaluate_row(row: Data) -> jax.Array:
            return jax.numpy.asarray(f(params, row | shared_entries if shared_names else row))

        lengths = list(dict.fromkeys(shape[0] for shape in shapes))
        row_count = lengths[0] if len(lengths) == 1 else _choose_row_count(evaluate_row, columns, lengths)
        values = _map_rows(evaluate_row, columns, row_count, 0)
        if values.ndim != 1:
            raise InputError(
                f"The function given to per_row must return a scalar, but it returns shape {values.shape[1:]}. "
                f"The data's arrays have shapes {shapes}; all columns must have the same length."
            )
        return values

    return compute_loglik
