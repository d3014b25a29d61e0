"""Running a pure call again later, on other arrays, with its objects as they first were."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxckpt._values import kinds
from jaxckpt._values.capture import trace_of
from jaxckpt._values.exchange import Exchange
from jaxckpt._values.snapshot import Part, Snapshot, write


class Replay:
    """A call as a function from the tracers it can reach to the arrays it returns.

    Args:
        call: Makes the call, given the snapshot's roots.
        before: The function and its arguments at the time of the call.
        impure: Makes the error for a call that changes the object at some path.

    Attributes:
        inputs: The tracers that the call can reach.
    """

    def __init__(
        self,
        call: Callable[[dict[str, Any]], Any],
        before: Snapshot,
        impure: Callable[[str], Exception],
    ) -> None:
        self._call, self._before, self._impure = call, before, impure
        traces = map(trace_of, before.leaves)
        self.inputs = [x for x, t in zip(before.leaves, traces, strict=True) if t and t.is_valid()]
        self._exchange = Exchange(before.parts, self.inputs)
        self._exchange.check(before.roots)
        self._finished = False
        self._first: tuple[Exchange, dict[str, Any], list[Any]] | None = None

    def __call__(self, *values: Any) -> list[Any]:
        """Runs the call with `values` for `inputs`, and lists the new arrays in its result."""
        later = self._before.restore()
        try:
            self._exchange.apply(values)
            during = self._before.again()
            result = self._call(self._before.roots)
            for was, now in during.changes():
                if _is_mutation(was, now):
                    raise self._impure(during.path(was.owner))
        finally:
            self._before.restore()
            write(later)
        new = self._before.additions(result, [])
        outputs = [x for x in new.leaves if isinstance(x, jax.Array)]
        if not self._finished:
            exchange = Exchange(new.parts, outputs)
            exchange.check(new.roots)
            original = dict(zip(map(id, values), self.inputs, strict=True))
            self._first = exchange, new.roots, [original.get(id(x)) for x in outputs]
        return outputs

    def finish(self, values: Sequence[Any]) -> Any:
        """Returns the first run's result with `values` for its arrays, and lets go of it."""
        assert self._first is not None
        (exchange, roots, inputs), self._first, self._finished = self._first, None, True
        exchange.apply([v if x is None else x for x, v in zip(inputs, values, strict=True)])
        return roots["result"]


def _is_mutation(was: Part, now: Part) -> bool:
    if was.kind is kinds.MEMO:
        return False
    if was.kind in (kinds.GLOBALS, kinds.CLASS):
        # Python keeps notes of its own in these, such as `__warningregistry__`.
        old, new = kinds.pairs(was.held), kinds.pairs(now.held)
        names = (name for name in old | new if not str(name).startswith("__"))
        return any(old.get(n, kinds.MISSING) is not new.get(n, kinds.MISSING) for n in names)
    return True
