"""The one notion of "any Python value" that the transforms share.

Flattening a value as a pytree loses its key order, its identity and changes made to it. So values
are left as they are: a `Snapshot` records what each reachable object holds, and tracers are
exchanged in place.
"""

from jaxckpt._values.capture import Capture, capture, trace_flat
from jaxckpt._values.code import innermost
from jaxckpt._values.copy import map_leaves
from jaxckpt._values.exchange import substitute
from jaxckpt._values.replay import Replay
from jaxckpt._values.snapshot import Snapshot

__all__ = [
    "Capture",
    "Replay",
    "Snapshot",
    "capture",
    "innermost",
    "map_leaves",
    "substitute",
    "trace_flat",
]
