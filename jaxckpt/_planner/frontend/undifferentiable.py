"""Saying why a loss has no gradient."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jax.extend.core import Jaxpr

from jaxckpt._base.private import messages
from jaxckpt._base.private.equations import inner_jaxprs
from jaxckpt._base.sources import source_line


@contextlib.contextmanager
def explained(loss: Jaxpr) -> Iterator[None]:
    """Says what to do about JAX's refusal to differentiate `loss`."""
    try:
        yield
    except (TypeError, ValueError, NotImplementedError) as error:
        if not messages.is_about_while_loop(error):
            error.add_note("This comes from differentiating the loss, with or without a budget.")
            raise
        lines = " or ".join(dict.fromkeys(_while_loops(loss, None)))
        raise ValueError(
            f"The loss differentiates a lax.while_loop{f' at {lines}' if lines else ''}, or a "
            "fori_loop with traced bounds, which has no reverse-mode derivative. Use "
            "jaxckpt.while_loop(cond, body, init, max_steps=...) in its place, or put its inputs "
            "through jax.lax.stop_gradient."
        ) from None


def _while_loops(jaxpr: Jaxpr, origin: Any) -> Iterator[str]:
    """The source lines of the loops that no custom rule hides."""
    for eqn in jaxpr.eqns:
        where, name = (eqn.source_info, origin), eqn.primitive.name
        if name == "while" and (line := source_line(where)):
            yield str(line)
        if not name.startswith("custom_"):
            for inner in inner_jaxprs(eqn):
                yield from _while_loops(inner, where)
