"""Classes that JAX and Equinox don't export, and that are known only by their names."""

from typing import Any


def writes_ref(effect: Any) -> bool:
    return type(effect).__name__ in ("WriteEffect", "AccumEffect")


def uses_ref(effect: Any) -> bool:
    others = ("ReadEffect", "InternalMutableArrayEffect")
    return writes_ref(effect) or type(effect).__name__ in others


def only_names_axis(effect: Any) -> bool:
    """Whether an effect is that of a collective, which only records its axis name."""
    return type(effect).__name__ == "NamedAxisEffect"


def is_ordered(effect: Any) -> bool:
    return "Ordered" in type(effect).__name__


def is_debugging(effect: Any) -> bool:
    """Whether an effect is that of `jax.debug.print` or `jax.debug.callback`."""
    return "Debug" in type(effect).__name__


def is_unspecified(placement: Any) -> bool:
    """Whether a sharding or a layout among a jit's parameters was left open."""
    return placement is None or type(placement).__name__ == "UnspecifiedValue"


def is_scoped_setting(x: Any) -> bool:
    """Whether this is one of JAX's settings that `with x(value):` changes."""
    is_of_jax = str(type(x).__module__).partition(".")[0] == "jax"
    return is_of_jax and hasattr(type(x), "get_global") and callable(x)


def block_extent(dimension: Any) -> int:
    """The elements along one dimension of a Pallas block, or 0 if blocks may not tile the array."""
    kind = type(dimension).__name__
    if kind == "Blocked":
        return dimension.block_size
    return 1 if kind == "Squeezed" else 0


def is_equinox_wrapper(x: Any) -> bool:
    """Whether a module is one of Equinox's transforms or bound methods, and none of the user's."""
    return type(x).__module__.startswith("equinox._")


# The attributes by which a Linen module, and its `Scope`, reach the model around them.
MODULE_PARENTS, SCOPE_PARENTS = ("_parent_ref",), ("parent", "_root")
