"""What is derived from a traced gradient on any devices: its hashes, and its fused variants."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
from cachetools import LRUCache

from jaxckpt._base.jaxpr_key import jaxpr_key
from jaxckpt._base.jaxprs import contains
from jaxckpt._base.quirks import Quirks
from jaxckpt._planner.devices.target import Target
from jaxckpt._planner.driver import fusing
from jaxckpt._planner.driver.budget import DEFAULTS, Options
from jaxckpt._planner.driver.faults import log, tolerating
from jaxckpt._planner.emit.step import PlannedStep, plain_step, planned_step
from jaxckpt._planner.frontend.attention.rewrite import FusedAttention
from jaxckpt._planner.frontend.attention.signatures import Signature
from jaxckpt._planner.frontend.program import Program
from jaxckpt._planner.ir.choice import PLAIN
from jaxckpt._planner.store.cache import remembered
from jaxckpt._planner.store.identity import (
    Identity,
    contents_of,
    fingerprint_of,
    is_of_this_version,
    operations_of,
    signature_of,
    toolchain,
)
from jaxckpt._planner.store.record import Record

# Versions of jaxckpt differ in which of these they open, and in how they trace their own layers
# ("attach_rule"). So the products inside them may count in one version's signature and not in ours.
# The same goes for a checkpoint around a scan.
_OPENED_DIFFERENTLY = ("attach_rule", "cond", "shard_map", "while")


class Planning:
    """All that is derived from one exact program. Calls that trace alike share it.

    Attributes:
        program: The first such call's.
        latest: The last one's, whose source lines may be others.
        kernels: The attention that this program has fused, if it is such a rewrite of another.
        fusions: For each rewrite that has been asked for, what it fused and what it left.
    """

    def __init__(self, program: Program) -> None:
        self.program = self.latest = program
        self.kernels: list[Signature] = []
        self.fusions: dict[str, FusedAttention] = {}
        self._variants: dict[str, Planning] = {"": self}

    @functools.cached_property
    def identity(self) -> Identity:
        program, contents = self.program, contents_of(self.program.step, ordered=False)
        with tolerating("The loss can't be planned"):
            graph, count = program.graph, program.parameters
            return Identity(contents, operations_of(graph, count), signature_of(graph, count))
        return Identity(contents)

    @functools.cached_property
    def fingerprint(self) -> str:
        """That of its graph, or "" if it has none. The plain step can still run then."""
        with tolerating("The loss can't be planned"):
            return fingerprint_of([self.program.graph])
        return ""

    @functools.cached_property
    def plain(self) -> Any:
        return jax.jit(plain_step(self.program.step, self.program.outputs))

    def variant(self, name: str) -> "Planning":
        """The rewrite of this program that a record's schedule refers to, or else this one."""
        if name not in self._variants:
            self._variants[name] = self
            with tolerating("Attention stays as it is written"):
                self._variants[name] = self._fused(name) or self
        return self._variants[name]

    def _fused(self, name: str) -> "Planning | None":
        # An earlier call's derivative rules may hold tracers that are gone.
        self.fusions[name] = fusion = FusedAttention(self.latest, fusing.IMPLEMENTATIONS[name])
        if not fusion.kernels:
            return None
        fused = Planning(fusion.program())
        fused.kernels = fusion.kernels
        return fused

    def fused(self, target: Target, options: Options = DEFAULTS) -> str:
        """The variant with the target's fused attention, or "" if there is none to use."""
        name = fusing.wanted(target, options)
        kernels = self.variant(name).kernels
        if not kernels:
            return ""
        if obstacle := fusing.obstacle(name, kernels, target):
            _warn_once(f"Attention stays as it is written, which is slower: {obstacle}")
            return ""
        return name

    def cited(self) -> "Planning":
        """The same, with the source lines of the latest call."""
        return self if self.latest is self.program else Planning(self.latest)

    def step_of(self, record: Record, quirks: Quirks) -> PlannedStep:
        """The functions of a record that has a schedule."""
        assert record._choice and record._schedule
        graph = self.variant(record._variant).program.graph
        return planned_step(graph, record._schedule, quirks, record._choice.padded_of())

    def holds(self, saved: Record, constants: str) -> bool:
        """Whether a plan's figures are for this very program, these constants and this compiler.

        Raises:
            ValueError: The plan is for another function.
        """
        self.check_model(saved)
        return (
            (saved._identity, saved._toolchain) == (self.identity, toolchain())
            and saved._constants == constants
            and saved._choice is not None
            and (
                saved._choice == PLAIN
                or saved._fingerprint == self.variant(saved._variant).fingerprint
            )
        )

    def check_model(self, saved: Record) -> None:
        """Raises a `ValueError` if a plan is for another function."""
        ours, theirs = self.identity, saved._identity
        if ours.contents == theirs.contents:
            return
        differs = ours.signature != theirs.signature
        # Another version of JAX may write the same function in other primitives.
        if saved._toolchain == toolchain():
            differs |= ours.operations != theirs.operations
        if differs and (is_of_this_version(saved._toolchain) or self._has_stable_signature()):
            raise ValueError(
                "This plan doesn't match the loss that it is applied to: the function, or the "
                "shapes or dtypes of its arguments, differ from those it was made for. Make a new "
                "plan with jaxckpt.plan, or use jaxckpt.value_and_grad, which plans for each shape."
            )

    def _has_stable_signature(self) -> bool:
        """Whether every version of jaxckpt gives this program the same signature."""
        eqns = (self.program.forward or self.program.step).eqns
        return not any(contains(eqn, _is_opened_differently) for eqn in eqns)


def _is_opened_differently(eqn: Any) -> bool:
    if "prevent_cse" in eqn.params or eqn.primitive.name.startswith("remat"):
        return contains(eqn, lambda inner: inner.primitive.name == "scan")
    return eqn.primitive.name in _OPENED_DIFFERENTLY


_warn_once = functools.cache(log.warning)
plannings = LRUCache[Hashable, Planning](16)


def shared(key: Hashable) -> Hashable:
    """The key of what holds a program, or None if that must not outlive its call.

    A program's derivative rules may close over tracers, which JAX's leak checker would find.
    """
    return None if jax.config.values["jax_check_tracer_leaks"] else key


def planning_of(program: Program) -> Planning:
    # The step has no derivative rules left to run, but it does hold its host callbacks.
    key: Any = jaxpr_key(program.step, rules=program.has_effects)
    key = key and (key, program.parameters, program.readings)
    found = remembered(plannings, shared(key), lambda: Planning(program))
    found.latest = program
    return found
