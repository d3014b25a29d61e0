"""Policies: rules that say, for each value of the forward pass, whether it is kept and where."""

import abc
import dataclasses
import fnmatch
import glob
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import jax
from jax.ad_checkpoint import Offloadable, Recompute
from jax.extend.core import Primitive, primitives

from jaxckpt._base.quirks import quirks_of
from jaxckpt._base.sizes import nbytes, parse_size
from jaxckpt._checkpoint.ties import FIND_THEIR_RESULT

PolicyLike: TypeAlias = "Policy | Callable[..., Any] | str | None"
# False: recompute the value. True: keep it on the device. Otherwise, where to move it.
Fate: TypeAlias = bool | Offloadable

_STOCK = jax.checkpoint_policies
_VIEWS = ("broadcast_in_dim", "reshape")


@dataclasses.dataclass(frozen=True)
class Value:
    """A result of one operation, as a policy sees it."""

    primitive: Primitive
    operands: Sequence[Any]
    params: Mapping[str, Any]
    names: Sequence[str]
    size: Callable[[], int]


class Policy(abc.ABC):
    """What a checkpoint keeps. Build one from the values and functions in `jaxckpt.policies`."""

    # Whether JAX, which shows a policy one operation at a time, can apply this rule exactly.
    _by_operation: ClassVar[bool] = True
    _offloads: ClassVar[bool] = False

    @abc.abstractmethod
    def _fate(self, value: Value) -> Fate: ...

    def _terms(self) -> Iterator["Policy"]:
        yield self
        for term in vars(self).values():
            if isinstance(term, Policy):
                yield from term._terms()

    def _patterns(self) -> Sequence[str]:
        return ()

    def __call__(self, primitive: Any = None, /, *operands: Any, **params: Any) -> Fate:
        """Answers as one of JAX's policies, so that `jax.checkpoint` can use it too."""
        if not isinstance(primitive, Primitive):
            raise TypeError(f"{self!r} is already a policy. Pass it without calling it.")

        if primitive.name in FIND_THEIR_RESULT and self._keeps_no_comparison(operands):
            return False
        # That derivative reads the maximum reshaped. A policy by size keeps a view's source anyway.
        if primitive.name in _VIEWS and any(isinstance(t, _SmallerThan) for t in self._terms()):
            return False

        def size() -> int:
            results, _ = primitive.abstract_eval(*operands, **params)
            return sum(map(nbytes, results if primitive.multiple_results else [results]))

        named = [params["name"]] if primitive.name == "name" else []
        return self._fate(Value(primitive, operands, params, named, size))

    def _keeps_no_comparison(self, operands: Sequence[Any]) -> bool:
        """Whether JAX would compare recomputed operands with their maximum, if that were kept."""
        operand = max(operands, key=nbytes)
        return not self(primitives.eq_p, operand, operand)

    def __or__(self, other: PolicyLike) -> "Policy":
        return _Either(self, as_policy(other))

    def __ror__(self, other: PolicyLike) -> "Policy":
        return _Either(as_policy(other), self)

    def __and__(self, other: PolicyLike) -> "Policy":
        return _Both(self, as_policy(other))

    def __rand__(self, other: PolicyLike) -> "Policy":
        return _Both(as_policy(other), self)

    def __invert__(self) -> "Policy":
        return _Not(self)


def _check_offloading(policy: Policy) -> None:
    """A policy can't see whether its checkpoint is in a scan, so this refuses it anywhere."""
    if quirks_of().miscompiles_host_slices:
        raise RuntimeError(
            f"policy={policy!r} can't be used on a GPU with jax {jax.__version__}: in a scan, XLA "
            "reads offloaded values back in the wrong order, which gives wrong gradients. Upgrade "
            "to jax 0.11.1 or later (Python 3.12), or let jaxckpt.jit do the offloading."
        )


@dataclasses.dataclass(frozen=True, repr=False)
class _Stock(Policy):
    rule: Callable[..., Any]
    label: str = dataclasses.field(compare=False)

    def _fate(self, value: Value) -> Fate:
        fate = self.rule(value.primitive, *value.operands, **value.params)
        if fate is None or callable(fate):
            raise TypeError(
                f"policy={self!r} returned {fate!r}, not a bool. If it makes policies, call it."
            )
        if isinstance(fate, Offloadable):
            _check_offloading(self)
            return fate
        return fate is not Recompute and bool(fate)

    def _patterns(self) -> Sequence[str]:
        if getattr(self.rule, "__module__", None) != _STOCK.dots_saveable.__module__:
            return ()
        # JAX's policies by name hold their names in a closure or, in some versions, in fields.
        if inspect.isfunction(self.rule):
            held = inspect.getclosurevars(self.rule).nonlocals.values()
        else:
            held = vars(self.rule).values()
        return sorted(
            glob.escape(str(n)) for s in held if isinstance(s, set | frozenset) for n in s
        )

    def __repr__(self) -> str:
        return self.label


@dataclasses.dataclass(frozen=True, repr=False)
class _Names(Policy):
    patterns: tuple[str, ...]

    def _fate(self, value: Value) -> Fate:
        return any(matches(name, pattern) for name in value.names for pattern in self.patterns)

    def _patterns(self) -> Sequence[str]:
        return self.patterns

    def __repr__(self) -> str:
        return f"names({', '.join(map(repr, self.patterns))})"


@dataclasses.dataclass(frozen=True, repr=False)
class _SmallerThan(Policy):
    _by_operation = False
    limit: int
    written: object = dataclasses.field(compare=False)

    def _fate(self, value: Value) -> Fate:
        return value.size() < self.limit

    def __repr__(self) -> str:
        return f"smaller_than({self.written!r})"


@dataclasses.dataclass(frozen=True, repr=False)
class _Offload(Policy):
    _by_operation = False
    _offloads = True
    policy: Policy

    def _fate(self, value: Value) -> Fate:
        _check_offloading(self)
        return self.policy._fate(value) and Offloadable(src="device", dst="pinned_host")

    def __repr__(self) -> str:
        return f"offload({self.policy!r})"


@dataclasses.dataclass(frozen=True, repr=False)
class _Either(Policy):
    left: Policy
    right: Policy

    def _fate(self, value: Value) -> Fate:
        left, right = self.left._fate(value), self.right._fate(value)
        return right if isinstance(right, Offloadable) else left or right

    def __repr__(self) -> str:
        return f"({self.left!r} | {self.right!r})"


@dataclasses.dataclass(frozen=True, repr=False)
class _Both(Policy):
    _by_operation = False
    left: Policy
    right: Policy

    def _fate(self, value: Value) -> Fate:
        left, right = self.left._fate(value), self.right._fate(value)
        return right and left if isinstance(left, Offloadable) else left and right

    def __repr__(self) -> str:
        return f"({self.left!r} & {self.right!r})"


@dataclasses.dataclass(frozen=True, repr=False)
class _Not(Policy):
    _by_operation = False
    policy: Policy

    def _fate(self, value: Value) -> Fate:
        return not self.policy._fate(value)

    def __repr__(self) -> str:
        return f"~{self.policy!r}"


nothing: Policy = _Stock(_STOCK.nothing_saveable, "nothing")
everything: Policy = _Stock(_STOCK.everything_saveable, "everything")
dots: Policy = _Stock(_STOCK.dots_saveable, "dots")
dots_no_batch: Policy = _Stock(_STOCK.dots_with_no_batch_dims_saveable, "dots_no_batch")


def matches(name: str, pattern: str) -> bool:
    """Whether a pattern of `names` selects a name."""
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def names(*patterns: str) -> Policy:
    """Keeps the values that `jaxckpt.name` tagged with a matching name.

    Args:
        *patterns: Names, or shell-style patterns such as `"attn_*"`. One that matches nothing in
            the checkpointed function gives a warning.
    """
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(
            f'names takes one or more strings, as in names("attn_*", "mlp"), but got {patterns!r}.'
        )
    return _Names(patterns)


def smaller_than(size: int | float | str) -> Policy:
    """Keeps the values of fewer than `size` bytes, given as a number or as in `"1MiB"`."""
    return _SmallerThan(parse_size(size, argument="size"), size)


def offload(policy: PolicyLike) -> Policy:
    """Keeps in the host's memory what `policy` would keep on the device.

    In `p | q` and `p & q`, a value that is kept goes to the host if either side sends it there.
    """
    return _Offload(as_policy(policy))


_BY_NAME = {
    **{name: _Stock(rule, name) for name, rule in vars(_STOCK).items() if "save_" not in name},
    **{repr(policy): policy for policy in (nothing, everything, dots, dots_no_batch)},
}
del _BY_NAME["offload_dot_with_no_batch_dims"]
_FACTORIES = (
    *(names, smaller_than, offload),
    *(rule for name, rule in vars(_STOCK).items() if name not in _BY_NAME),
)


def as_policy(policy: PolicyLike) -> Policy:
    """Reads the `policy` argument: a `Policy`, one of JAX's, the name of either, or None."""
    if policy is None:
        return nothing
    if isinstance(policy, Policy):
        return policy
    if isinstance(policy, str):
        if policy not in _BY_NAME:
            raise ValueError(
                f"policy={policy!r} is not the name of a policy. Use 'nothing', 'everything', "
                f"'dots' or 'dots_no_batch', or policies.names({policy!r}) for a tagged value."
            )
        return _BY_NAME[policy]
    if not callable(policy):
        raise TypeError(
            f"policy={policy!r} is a {type(policy).__name__}, not a policy. "
            "Use one from jaxckpt.policies, and combine several with |."
        )
    label = getattr(policy, "__qualname__", repr(policy)).removesuffix(".<locals>.policy")
    if any(policy is factory for factory in _FACTORIES):
        raise TypeError(f"policy={label} makes policies, and is not one. Call it: {label}(...).")
    if label.startswith("save_anything_except_these_names."):
        raise ValueError(
            "JAX's save_anything_except_these_names ignores its names and saves everything. "
            "Use policy=~jaxckpt.policies.names(...)."
        )
    return _Stock(policy, label)
