"""Every primitive that JAX exports has been classified."""

import jax
from jax.extend import core

from mlejax.tracing import primitives

CLASSES = [
    primitives.ELEMENTWISE,
    primitives.REARRANGEMENTS,
    primitives.REDUCTIONS,
    primitives.CUMULATIVE,
    primitives.WINDOW_REDUCTIONS,
    primitives.INDEXING,
    primitives.PLACEMENTS,
    primitives.FACTORISATIONS,
    primitives.CONTROL_FLOW,
    primitives.CALLS,
    primitives.CUSTOM_RULES,
    primitives.MUTATIONS,
    primitives.SPECIAL_CASES,
    primitives.UNANALYSED,
]


def test_each_primitive_is_in_exactly_one_class():
    exports = [item for module in (core.primitives, jax.lax, jax.lax.linalg) for item in vars(module).values()]
    names = {item.name for item in exports if isinstance(item, core.Primitive)}
    assert len(names) > 150
    assert [name for name in sorted(names) if sum(name in members for members in CLASSES) != 1] == []
