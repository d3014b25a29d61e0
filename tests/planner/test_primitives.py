"""Each primitive of the installed JAX has a slicing rule, or a reason for having none."""

import gc
import importlib

from jax.extend.core import Primitive

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.ops.unsliced import REASONS

# These define primitives, and `import jax` doesn't load them.
MODULES = (
    "jax.experimental.pallas.tpu",
    "jax.scipy.linalg",
    "jax.scipy.special",
    "jax.experimental.checkify",
    "jax.export",
)
# The primitives of these packages appear only inside a kernel, or inside their own transformation.
INNER = ("pallas", "sparse", "mosaic", "jet", "roofline")


def primitives():
    """The names of those that JAX's own modules hold."""
    for module in MODULES:
        importlib.import_module(module)
    modules = (x for x in gc.get_objects() if type(x) is type(gc))
    own = [m for m in modules if m.__name__.startswith("jax.")]
    return {
        value.name
        for module in own
        if not any(part in module.__name__ for part in INNER)
        for value in list(vars(module).values())
        if issubclass(type(value), Primitive)
    }


def test_each_has_a_rule_or_a_reason():
    names = primitives() | {"pallas_call"}
    assert len(names) > 250
    ruled = {op for op, rule in ops.RULES.items() if rule.splits is not ops.Rule().splits}
    assert sorted(names - ruled - REASONS.keys()) == []
    assert sorted(ruled & REASONS.keys()) == []
