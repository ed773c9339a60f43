"""mlejax as a contender: plain starts and default settings."""

import numpy as np

from benchmarks.harness import Answer, define_contender
from benchmarks.models import Data, Model


def build_start(model: Model, data: Data) -> dict:
    import mlejax as mle

    constructors = {"positive": mle.positive, "ordered": mle.ordered, "simplex": mle.simplex}
    constructors |= {"unit": lambda value: mle.interval(value, 0.0, 1.0), None: lambda value: value}
    constructors |= {"nonnegative": lambda value: mle.bounded(value, 0.0, np.inf)}
    return {name: constructors[model.constraints.get(name)](value) for name, value in model.start(data).items()}


def extract_answer(result, names, is_batch: bool = False) -> Answer:
    """Flatten the leaves `names`. Reading `se` is part of every timed call, since it is computed on demand."""
    shape = (len(result), -1) if is_batch else -1
    return Answer(*(np.hstack([np.reshape(tree[n], shape) for n in names]) for tree in (result.params, result.se)))


@define_contender("mlejax")
def prepare_fit(model, data):
    import mlejax as mle

    start = build_start(model, data)
    return lambda _: extract_answer(mle.fit(model.loglik, start, data, cov="sandwich"), start)


@define_contender("mlejax")
def prepare_fit_many(model, data, by=None, shared=None):
    import mlejax as mle

    start = build_start(model, data)
    return lambda _: extract_answer(
        mle.fit_many(model.loglik, start, data, by=by, shared=shared, cov="sandwich"), start, is_batch=True
    )
