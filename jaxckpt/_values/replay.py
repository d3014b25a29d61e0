"""Running a pure call again later, on other arrays, with its objects as they first were."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt._base.private.traces import trace_of
from jaxckpt._values import kinds
from jaxckpt._values.exchange import Exchange
from jaxckpt._values.snapshot import Part, Snapshot, write


class Replay:
    """A call as a function from the tracers it can reach to the arrays it returns.

    Args:
        call: Makes the call, given the snapshot's roots.
        before: The function and its arguments at the time of the call.
        impure: Makes the error for a call that does something, such as "changes args[0]".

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
        arrays = filter(_cannot_be_restored, before.objects.values())
        self._checksums = [(array, _checksum(array)) for array in arrays]
        self._finished = False
        self._first: tuple[Exchange, dict[str, Any], list[Any]] | None = None

    def __call__(self, *values: Any) -> list[Any]:
        """Runs the call with `values` for `inputs`, and lists the new arrays in its result."""
        later = self._before.restore()
        try:
            if self._finished:
                self._check_arrays("reads {}, a NumPy array that has changed since the call")
            self._exchange.apply(values)
            during = self._before.again()
            result = self._call(self._before.roots)
            for was, now in during.changes():
                if _is_mutation(was, now):
                    raise self._impure(f"changes {during.path(was.owner)}")
            if not self._finished:
                self._check_arrays("changes {}")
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

    def _check_arrays(self, complaint: str) -> None:
        for array, checksum in self._checksums:
            if _checksum(array) != checksum:
                raise self._impure(complaint.format(self._before.path(array)))

    def finish(self, values: Sequence[Any]) -> Any:
        """Returns the first run's result with `values` for its arrays, and lets go of it."""
        assert self._first is not None
        (exchange, roots, inputs), self._first, self._finished = self._first, None, True
        exchange.apply([v if x is None else x for x, v in zip(inputs, values, strict=True)])
        return roots["result"]


def _cannot_be_restored(x: Any) -> bool:
    """Whether this is an array that can change, but is too large to copy or is a read-only view."""
    # A memory map may be a whole data set, of which the call reads a few rows.
    if not isinstance(x, np.ndarray) or isinstance(x, np.memmap) or x.dtype.hasobject:
        return False
    if x.flags.writeable:
        return x.nbytes > kinds.LARGEST_WATCHED_ARRAY
    return isinstance(x.base, np.ndarray) and x.base.flags.writeable


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.asarray(array).ravel("K").view(np.uint8).data)


def _is_mutation(was: Part, now: Part) -> bool:
    if was.kind is kinds.MEMO:
        return False
    if was.kind in (kinds.GLOBALS, kinds.CLASS):
        # Python keeps notes of its own in these, such as `__warningregistry__`.
        old, new = kinds.pairs(was.held), kinds.pairs(now.held)
        names = (name for name in old | new if not str(name).startswith("__"))
        return any(old.get(n, kinds.MISSING) is not new.get(n, kinds.MISSING) for n in names)
    return True
