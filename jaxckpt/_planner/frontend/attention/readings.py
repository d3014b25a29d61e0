"""What the proofs learn from arrays that a loss closes over, such as a mask made with NumPy.

Those are inputs of a step, which calls share if they trace alike. So what was learnt from them is
kept with the program, and calls share a plan only if that is the same too.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr

from jaxckpt._planner.frontend.attention.masks import Inputs, Known, pattern_of
from jaxckpt._planner.frontend.attention.sites import find
from jaxckpt._planner.frontend.attention.terms import terms_of
from jaxckpt._planner.frontend.attention.views import Digits, View

# Each question that had an answer, with the slope, dtype, shape and bytes of that.
Readings = tuple[tuple[Any, tuple[int, Any, tuple[int, ...], bytes]], ...]


def readings_of(jaxpr: Jaxpr, arrays: Mapping[int, Any]) -> Readings:
    """What finding a loss's attention learns from its constants, and from inputs by position."""
    answers: dict[Any, Known | None] = {}

    def read(view: View, queries: Digits, keys: Digits) -> Known | None:
        position, contents = view.term.position, view.term.contents
        question = len(answers) if position is None else (position, view.dims, queries, keys)
        if position is None:
            # Differentiation turns the constants of a jitted function into inputs too.
            answers[question] = pattern_of(contents, view, queries, keys)
        elif keys and position in arrays and question not in answers:
            known = pattern_of(arrays[position], view, queries, keys)
            # A scalar, or a mask that hides nothing, is data that the next call may change.
            varies = known and (known.slope or np.any(known.table != known.table.flat[0]))
            answers[question] = known if varies else None
        return answers.get(question)

    find(terms_of(jaxpr), read)
    return tuple(
        (question, (known.slope, known.table.dtype, known.table.shape, known.table.tobytes()))
        for question, known in answers.items()
        if known
    )


def recalled(readings: Readings) -> Inputs:
    """The same answers, without the arrays."""
    answers = {
        question: Known(slope, np.frombuffer(data, dtype).reshape(shape))
        for question, (slope, dtype, shape, data) in readings
    }

    def read(view: View, queries: Digits, keys: Digits) -> Known | None:
        if view.term.position is None:
            return pattern_of(view.term.contents, view, queries, keys)
        return answers.get((view.term.position, view.dims, queries, keys))

    return read
