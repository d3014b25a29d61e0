"""From a traced call and a budget to a verified record, and from a record to functions."""

import dataclasses
import functools
import warnings
from collections.abc import Hashable
from typing import Any

import jax
from cachetools import LRUCache

from jaxckpt._base.errors import BudgetError
from jaxckpt._base.jaxpr_key import jaxpr_key
from jaxckpt._base.jaxprs import contains
from jaxckpt._base.quirks import Quirks
from jaxckpt._base.sizes import format_size
from jaxckpt._planner.analysis import explain
from jaxckpt._planner.analysis.obstacles import obstacles
from jaxckpt._planner.devices.cards import kind_of
from jaxckpt._planner.devices.target import Target
from jaxckpt._planner.driver import fusing
from jaxckpt._planner.driver.budget import DEFAULTS, Budget, Options, parse_budget
from jaxckpt._planner.driver.lessons import lessons
from jaxckpt._planner.driver.search import Outcome, Search, log
from jaxckpt._planner.emit.step import PlannedStep, plain_step, planned_step
from jaxckpt._planner.frontend.attention.kernel import Kernel
from jaxckpt._planner.frontend.attention.rewrite import Fusion
from jaxckpt._planner.frontend.attention.views import UnprovenError
from jaxckpt._planner.frontend.program import Program
from jaxckpt._planner.ir.check import ScheduleError, check
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.schedule import Schedule
from jaxckpt._planner.store.cache import on_disk, remembered
from jaxckpt._planner.store.identity import Identity, constants_of, identify, toolchain
from jaxckpt._planner.store.record import FORMAT_1, Record


class Planning:
    """All that is derived from one exact program. Calls that trace alike share it.

    Attributes:
        program: The first such call's.
        latest: The last one's, whose source lines may be others.
        kernels: The attention that this program has fused, if it is such a rewrite of another.
    """

    def __init__(self, program: Program) -> None:
        self.program = self.latest = program
        self.kernels: list[Kernel] = []
        self._unfused: dict[str, str] = {}
        self._variants: dict[str, Planning] = {"": self}

    @functools.cached_property
    def identity(self) -> Identity:
        return identify(self.program)

    @functools.cached_property
    def plain(self) -> Any:
        return jax.jit(plain_step(self.program.step, self.program.outputs))

    def variant(self, name: str) -> "Planning":
        """The rewrite of this program that a record's schedule refers to, or else this one."""
        if name not in self._variants:
            self._variants[name] = (name in fusing.IMPLEMENTATIONS and self._fused(name)) or self
        return self._variants[name]

    def _fused(self, name: str) -> "Planning | None":
        # An earlier call's derivative rules may hold tracers that are gone.
        fusion = Fusion(self.latest, fusing.IMPLEMENTATIONS[name])
        if not fusion.kernels:
            return None
        try:
            fused = Planning(fusion.program())
        except (*fusing.KERNEL_ERRORS, UnprovenError) as error:
            self._unfused[name] = f"its fused attention can't be traced here: {error}"
            return None
        fused.kernels = fusion.kernels
        # These tell the user's function from another, whether or not it can be rewritten.
        same = {"operations": self.identity.operations, "signature": self.identity.signature}
        fused.identity = fused.identity._replace(**same)
        return fused

    def fused(self, target: Target, options: Options = DEFAULTS) -> str:
        """The variant with the target's fused attention, or "" if there is none to use."""
        name = fusing.wanted(target, options)
        kernels = self.variant(name).kernels
        if not kernels and name not in self._unfused:
            return ""
        if obstacle := fusing.obstacle(name, kernels, target) or self._unfused.get(name):
            _warn_once(f"Attention stays as it is written, which is slower: {obstacle}")
            return ""
        return name

    def attention(self, record: Record) -> tuple[list[str], list[str]]:
        """In words: the attention that a record has fused, and that which it could not."""
        on_gpu = platform_of(record) == "gpu"
        name = fusing.rewrite_for(options_of(record), has_cudnn=on_gpu)
        if not name or record._schedule is None:
            return [], []
        fusion = Fusion(self.latest, fusing.IMPLEMENTATIONS[name])
        return fusion.done() if record._variant == name else [], fusion.left()

    def cited(self, variant: str = "") -> Graph:
        """A variant's graph, with the source lines of the latest call."""
        own = self if self.latest is self.program else Planning(self.latest)
        return own.variant(variant).program.graph

    def step(self, schedule: Schedule, quirks: Quirks) -> PlannedStep:
        return planned_step(self.program.graph, schedule, quirks)

    def _key(self, target: Target) -> Hashable:
        """All that bears on the compiler's figures."""
        constants = constants_of(target.constants.values())
        return self.identity, target.describe(), constants, toolchain()

    def search(self, target: Target, options: Options = DEFAULTS) -> Search:
        """The search of this program, with its attention fused if the options and target allow."""
        return self._search(self.fused(target, options), target, options.objective)

    def _search(self, variant: str, target: Target, objective: str) -> Search:
        own = self.variant(variant)

        def make() -> Search:
            if own.kernels:
                return fusing.FusedSearch(own.program, variant, self._search("", target, objective))
            return Search(own.program, target, objective)

        return remembered(_searches, (own._key(target), objective), make)

    def record(self, target: Target, budget: Budget, options: Options = DEFAULTS) -> Record:
        """The plan for a budget, which is found only once."""
        if budget.word == "auto":
            graph = self.program.graph
            reserved = sum(graph.sizes[v] for v in graph.step.outputs + graph.step.gradients)
            budget = Budget(
                budget.given, size=target.free_memory(reserved, self.program.parameters)
            )
        own = self.variant(self.fused(target, options))
        key = self._key(target), own.identity, budget.size, budget.share, budget.word, options
        solve = functools.partial(self._solve, target, budget, options)
        return remembered(_records, key, lambda: on_disk(key, solve))

    def _solve(self, target: Target, budget: Budget, options: Options) -> Record:
        search = self.search(target, options)
        with search.progress():
            limit = budget.limit(search.baseline.memory)
            outcome = search.least() if limit is None else search.within(limit)
            if outcome is None:
                least = search.least()
                largest = explain.largest_values(self.cited(least.variant), least.schedule)
                mostly = f", mostly {'; '.join(largest)}" if largest else ""
                blocked = obstacles(self.cited(least.variant), least.schedule, least=True)
                listed = "".join(f"\n- {line}" for line in blocked)
                raise BudgetError(
                    f"{budget} can't be kept: the least possible is {format_size(least.memory)} "
                    f"({least.memory} bytes){mostly}. Raise the budget or use a smaller batch."
                    + (listed and f"\nIn the way of slicing:{listed}"),
                    least.memory,
                )
        return self.describe(search, outcome, limit, options)

    def describe(
        self, search: Search, outcome: Outcome, limit: int | None, options: Options = DEFAULTS
    ) -> Record:
        target = search.target
        return Record(
            budget=outcome.memory if limit is None else limit,
            memory=outcome.memory,
            baseline_memory=search.baseline.memory,
            extra_flops=outcome.extra_flops,
            device=target.name,
            actions=(),
            argnums=0,
            has_aux=False,
            _least=limit is None,
            _placement=target.placement(),
            _toolchain=toolchain(),
            _identity=self.variant(outcome.variant).identity,
            _schedule=outcome.schedule,
            seconds=outcome.forecast(),
            baseline_seconds=search.baseline.forecast(),
            objective=search.objective,
            _variant=outcome.variant,
            _fuse_attention=options.fuse_attention,
            _skip_masked=options.skip_masked,
            _constants=constants_of(target.constants.values()),
        )

    def obstacle(self, record: Record) -> str | None:
        """Why the record's schedule is not valid here, if so. Raises for another function's."""
        own = self.variant(record._variant)
        ours, theirs = own.identity, record._identity
        if ours.fingerprint == theirs.fingerprint:
            return remembered(_faults, (ours, record), lambda: self._fault(record))
        # Another version of JAX may write the same function in other primitives.
        same_jax = record._toolchain == toolchain()
        # So may another version of jaxckpt, if the function uses its layers or its while loop.
        revised = record._variant == FORMAT_1 and any(
            node.eqn and contains(node.eqn, lambda eqn: eqn.primitive.name == "attach_rule")
            for node in own.program.graph.nodes
        )
        if ours.signature != theirs.signature or (
            same_jax and not revised and ours.operations != theirs.operations
        ):
            raise ValueError(
                "This plan doesn't match the loss that it is applied to: the function, or the "
                "shapes or dtypes of its arguments, differ from those it was made for. Make a new "
                "plan with jaxckpt.plan, or use jaxckpt.value_and_grad, which plans for each shape."
            )
        if record._variant in self._unfused:
            return self._unfused[record._variant]
        if revised:
            return "the loss uses a layer or a loop that this version of jaxckpt traces differently"
        if same_jax:
            return "the loss traces differently, as when a Python number has become an array"
        return f"the loss traces differently with {toolchain()}"

    def _fault(self, record: Record) -> str | None:
        """What is wrong with a schedule for this graph, such as one that an older planner made."""
        if record._schedule is None:
            return None
        barriers = (node.op == "optimization_barrier" for node in self.program.graph.nodes)
        if record._variant == FORMAT_1 and any(barriers):
            return "its schedule drops the loss's own optimization_barrier"
        try:
            check(self.variant(record._variant).program.graph, record._schedule)
        except ScheduleError as error:
            return f"its schedule would give wrong gradients, as {error}"
        return None

    def holds(self, record: Record, constants: str) -> bool:
        """Whether the record is for this very program, with these constants, and this compiler."""
        return (
            self.obstacle(record) is None
            and record._identity == self.variant(record._variant).identity
            and record._toolchain == toolchain()
            and record._constants in ("", constants)
        )

    def verified(self, record: Record, target: Target) -> Record:
        """The record with the compiler's figure for `target`, or a new one if that is too high."""
        options, own = options_of(record), self.variant(record._variant)

        def verify() -> tuple[Record, str | None]:
            obstacle = self.obstacle(record) or fusing.obstacle(
                record._variant, own.kernels, target
            )
            if obstacle is None:
                search = self._search(record._variant, target, record.objective)
                schedule = record._schedule
                outcome = search.baseline if schedule is None else search.placed(schedule)
                if outcome.memory <= record.budget:
                    figures: dict[str, Any] = {
                        "memory": outcome.memory,
                        "seconds": outcome.forecast(),
                        "device": target.name,
                        "_placement": target.placement(),
                        "_schedule": outcome.schedule,
                    }
                    return dataclasses.replace(record, **figures), None
                obstacle = f"it needs {format_size(outcome.memory)} here, on {target.name}"
            budget = parse_budget("min" if record._least else record.budget)
            return self.record(target, budget, options), obstacle

        found, obstacle = remembered(_verified, (own._key(target), record), verify)
        if obstacle:
            warnings.warn(
                f"This plan was made for {record.device} with {record._toolchain}, and does not "
                f"carry over: {obstacle}. It was made again, and needs "
                f"{format_size(found.memory)}. Call jaxckpt.plan here to save that work.",
                stacklevel=2,
            )
        return found


def options_of(record: Record) -> Options:
    return Options(record.objective, record._fuse_attention, record._skip_masked)


def platform_of(record: Record) -> str:
    kind = kind_of(record.device)
    return "cpu" if kind == "cpu" else "tpu" if kind.lower().startswith("tpu") else "gpu"


_warn_once = functools.cache(log.warning)
_plannings = LRUCache[Hashable, Planning](16)
_searches = LRUCache[Hashable, Search](8)
_records = LRUCache[Hashable, Record](256)
_faults = LRUCache[Hashable, str | None](256)
_verified = LRUCache[Hashable, tuple[Record, str | None]](64)


def forget() -> None:
    """Empties the caches of this process."""
    for cache in (_plannings, _searches, _records, _faults, _verified, lessons):
        cache.clear()
    planned_step.cache_clear()


def planning_of(program: Program) -> Planning:
    # The step has no derivative rules left to run, but it does hold its host callbacks.
    key: Any = jaxpr_key(program.step, rules=program.has_effects)
    key = key and (key, program.parameters, program.readings)
    found = remembered(_plannings, key, lambda: Planning(program))
    found.latest = program
    return found
