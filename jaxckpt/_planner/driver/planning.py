"""From a traced gradient and a budget to a verified record, and from a record to functions."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator
from typing import Any

import jax
from cachetools import LRUCache

from jaxckpt._base.jaxpr_key import jaxpr_key
from jaxckpt._base.jaxprs import contains
from jaxckpt._base.quirks import Quirks
from jaxckpt._base.sizes import format_size, nbytes
from jaxckpt._planner.analysis import explain
from jaxckpt._planner.analysis.obstacles import obstacles
from jaxckpt._planner.devices.cards import kind_of
from jaxckpt._planner.devices.target import Target
from jaxckpt._planner.driver import fusing
from jaxckpt._planner.driver.budget import DEFAULTS, Budget, Options, Request
from jaxckpt._planner.driver.faults import described, log, tolerating
from jaxckpt._planner.driver.judging import Search, Trial
from jaxckpt._planner.driver.planner import Planner, warn_of_replanning
from jaxckpt._planner.driver.refusal import Floor
from jaxckpt._planner.driver.search import GradientSearch
from jaxckpt._planner.emit.step import PlannedStep, plain_step, planned_step
from jaxckpt._planner.frontend.attention.rewrite import FusedAttention
from jaxckpt._planner.frontend.attention.signatures import Signature
from jaxckpt._planner.frontend.program import Program
from jaxckpt._planner.ir.choice import PLAIN
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.store.cache import records, remembered
from jaxckpt._planner.store.identity import (
    Identity,
    constants_of,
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
    """

    def __init__(self, program: Program) -> None:
        self.program = self.latest = program
        self.kernels: list[Signature] = []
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
            return fingerprint_of(self.program.graph)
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
        fusion = FusedAttention(self.latest, fusing.IMPLEMENTATIONS[name])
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

    def attention(self, record: Record) -> tuple[list[str], list[str]]:
        """In words: the attention that a record has fused, and that which it could not."""
        platform, options = platform_of(record), Request.of(record).options
        name = fusing.rewrite_for(options, has_cudnn=platform == "gpu", on_cpu=platform == "cpu")
        if not name or record._schedule is None:
            return [], []
        fusion = FusedAttention(self.latest, fusing.IMPLEMENTATIONS[name])
        return fusion.done() if record._variant == name else [], fusion.left()

    def cited(self, variant: str = "") -> Graph:
        """A variant's graph, with the source lines of the latest call."""
        own = self if self.latest is self.program else Planning(self.latest)
        return own.variant(variant).program.graph

    def step_of(self, record: Record, quirks: Quirks) -> PlannedStep:
        """The functions of a record that has a schedule."""
        assert record._choice and record._schedule
        graph = self.variant(record._variant).program.graph
        return planned_step(graph, record._schedule, quirks, record._choice.padded_of())

    def planner(self, target: Target, budget: Budget, options: Options) -> "GradientPlanner":
        return GradientPlanner(self, target, Request(budget, options=options))

    def record(self, target: Target, budget: Budget, options: Options = DEFAULTS) -> Record:
        """The plan for a budget, which is found only once."""
        if budget.word == "auto":
            results = self.program.step.outvars
            free = target.free_memory(sum(nbytes(v.aval) for v in results), self.program.parameters)
            budget = dataclasses.replace(budget, size=free, word=None)
            return self.planner(target, budget, options).find(budget)
        found = self.planner(target, budget, options).find(budget)
        if budget.size is not None:
            asked = f"The plan for {budget}, of {format_size(found.memory)},"
            target.check_memory(found.memory, asked)
        return found

    def holds(self, saved: Record, constants: str) -> bool:
        """Whether a plan's figures are for this very program, these constants and this compiler.

        Raises:
            ValueError: The plan is for another function.
        """
        self._check_model(saved)
        return (
            (saved._identity, saved._toolchain) == (self.identity, toolchain())
            and saved._constants == constants
            and saved._choice is not None
            and (
                saved._choice == PLAIN
                or saved._fingerprint == self.variant(saved._variant).fingerprint
            )
        )

    def _check_model(self, saved: Record) -> None:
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

    def verified(self, saved: Record, target: Target) -> Record:
        """A plan with the compiler's figure for `target`, or a new one if it doesn't hold there."""
        self._check_model(saved)
        request, own = Request.of(saved), self.variant(saved._variant)
        planner = GradientPlanner(self, target, request)

        def verify() -> Record:
            found = fusing.obstacle(saved._variant, own.kernels, target) or planner.carried_over(
                saved
            )
            if isinstance(found, Record):
                return found
            again = self.record(target, request.memory, request.options)
            warn_of_replanning(saved, found, again)
            return again

        return remembered(_verified, (planner.key_of(saved._variant), saved), verify)


class GradientPlanner(Planner):
    """Plans a gradient. Only its working memory counts."""

    def __init__(self, planning: Planning, target: Target, request: Request) -> None:
        super().__init__(target, request)
        self._planning, self._constants = planning, constants_of(target.constants.values())
        self._searches: dict[str, GradientSearch] = {}
        self._setting = target.describe(), self._constants, toolchain()

    @functools.cached_property
    def _fused(self) -> str:
        return self._planning.fused(self.target, self.request.options)

    def identity(self) -> Identity:
        return self._planning.identity

    def search(self, variant: str) -> GradientSearch:
        own, objective = self._planning.variant(variant), self.request.options.objective
        variant = variant if own.kernels else ""

        def make() -> GradientSearch:
            original = self.search("") if variant else None
            return GradientSearch(own.program, self.target, objective, variant, original)

        if variant not in self._searches:
            key = _shared((self.key_of(variant), objective))
            self._searches[variant] = remembered(_searches, key, make)
        return self._searches[variant]

    def searches(self) -> Iterator[Search]:
        # Written out, attention can be sliced along its queries, which a kernel can't.
        return map(self.search, dict.fromkeys((self._fused, "")))

    def _skipping(self, search: Search, found: Trial, limit: int, host: float) -> Trial:
        # A budget that the plain step meets changes nothing.
        if found.choice == PLAIN or not self.request.options.skip_masked:
            return found
        return self.search(search.variant).padding().improved(search, found, limit)

    def key_of(self, variant: str) -> Hashable:
        """All that bears on the compiler's figures for a variant."""
        fingerprint = self._planning.variant(variant).fingerprint
        return self.identity(), variant, fingerprint, self._setting

    def _surroundings(self) -> Hashable:
        return self.key_of(self._fused)

    def _plain_flops(self) -> int:
        return self._planning.program.flops

    def figures(self, trial: Trial) -> dict[str, Any]:
        placed = {"_placement": self.target.placement(), "_constants": self._constants}
        return super().figures(trial) | placed

    def _floor(self, least: Trial) -> Floor:
        graph, schedule = self._planning.cited(least.variant), least.schedule
        weights = {graph.values[v].shape for v in graph.step.gradients} - {()}
        held = explain.at_peak(graph, schedule.steps if schedule else graph.step.nodes)
        fixed = sum(size for _, v, size in held if graph.values[v].shape in weights)
        return Floor(
            explain.largest_values(graph, schedule),
            min(fixed // self.target.devices, least.memory),
            obstacles=described(lambda: obstacles(graph, schedule, least=True)),
        )


def _is_opened_differently(eqn: Any) -> bool:
    if "prevent_cse" in eqn.params or eqn.primitive.name.startswith("remat"):
        return contains(eqn, lambda inner: inner.primitive.name == "scan")
    return eqn.primitive.name in _OPENED_DIFFERENTLY


def platform_of(record: Record) -> str:
    kind = kind_of(record.device)
    return "cpu" if kind == "cpu" else "tpu" if kind.lower().startswith("tpu") else "gpu"


_warn_once = functools.cache(log.warning)
_plannings = LRUCache[Hashable, Planning](16)
_searches = LRUCache[Hashable, GradientSearch](8)
_verified = LRUCache[Hashable, Record](64)


def _shared(key: Hashable) -> Hashable:
    """The key of what holds a program, or None if that must not outlive its call.

    A program's derivative rules may close over tracers, which JAX's leak checker would find.
    """
    return None if jax.config.values["jax_check_tracer_leaks"] else key


def forget() -> None:
    """Empties the caches of this process."""
    for cache in (_plannings, _searches, records, _verified):
        cache.clear()
    planned_step.cache_clear()


def planning_of(program: Program) -> Planning:
    # The step has no derivative rules left to run, but it does hold its host callbacks.
    key: Any = jaxpr_key(program.step, rules=program.has_effects)
    key = key and (key, program.parameters, program.readings)
    found = remembered(_plannings, _shared(key), lambda: Planning(program))
    found.latest = program
    return found
