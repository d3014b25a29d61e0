"""From a traced step and its limits to a record that has been compiled as it will run."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxckpt._base.costs import flops
from jaxckpt._base.errors import BudgetError
from jaxckpt._base.jaxprs import all_equations
from jaxckpt._base.sizes import format_size
from jaxckpt._planner.devices.pinned import HostLimit
from jaxckpt._planner.driver.budget import Budget, Request
from jaxckpt._planner.driver.deferring import scopes_of
from jaxckpt._planner.driver.faults import described, tolerating
from jaxckpt._planner.driver.padding import MOST_SLOWER, with_skipping
from jaxckpt._planner.driver.planner import Planner
from jaxckpt._planner.driver.refusal import Floor, refusal_of_the_host
from jaxckpt._planner.driver.search import Search, Trial
from jaxckpt._planner.ir.choice import AS_WRITTEN, PLAIN
from jaxckpt._planner.store import cache
from jaxckpt._planner.store.hashes import digest
from jaxckpt._planner.store.identity import Identity, constants_of, contents_of, toolchain
from jaxckpt._planner.store.record import Record
from jaxckpt._step.driver.boundary import Boundary, is_on_host
from jaxckpt._step.driver.constants import present_bytes
from jaxckpt._step.driver.describe import Description, argument_places
from jaxckpt._step.driver.floor import floor_of
from jaxckpt._step.driver.record import StepRecord
from jaxckpt._step.driver.search import REWRITTEN, SKIPPING, StepSearch
from jaxckpt._step.driver.tracing import SIGNATURE, listed
from jaxckpt._step.driver.variants import Variants

# The figures of a plain step that has not been compiled, as it is sure not to fit.
_NO_BASELINE = {"baseline_memory": 0, "baseline_seconds": None}


class StepPlanner(Planner):
    """Plans one traced step. All that it holds on a device counts.

    Args:
        boundary: The step.
        request: Its limits.
        options: Its options of `jax.jit`.
        leaves: The arguments that it was first called with, which hold memory already.

    Attributes:
        on_host: The bytes per device of those arguments that are on the host.
        host: What each host can hold.
        runs: Whether its devices are attached.
    """

    def __init__(
        self,
        boundary: Boundary,
        request: Request,
        options: Mapping[str, Any],
        leaves: Sequence[Any],
    ) -> None:
        super().__init__(target := boundary.target, request)
        self.boundary, self._searches = boundary, dict[str, StepSearch]()
        given = (key for key in SIGNATURE if options.get(key) is not None)
        self._signature = tuple((key, listed(options[key])) for key in given)
        present = [i for i in boundary.arrays if isinstance(leaves[i], jax.Array)]
        self.on_host = sum(boundary.size(i) for i in present if is_on_host(leaves[i].sharding))
        on_card = sum(map(boundary.size, present)) - self.on_host + present_bytes(boundary.closed)
        self._on_card = 0 if target.chip else on_card
        self._offloads = request.offload is True or (
            request.offload == "auto" and target.quirks.separate_host_memory
        )
        # These agree among all processes, so they come before anything that only some may do.
        self._capacity, self.host = target.capacity(), HostLimit(math.inf)
        if self._offloads or request.host is not None:
            self.host = target.host_limit(request.host, self.on_host)
        self.runs = self.search("").runs

    def identity(self) -> Identity:
        return self._identity

    @functools.cached_property
    def _identity(self) -> Identity:
        boundary, closed = self.boundary, self.boundary.closed
        shardings = [
            s and (getattr(s, "spec", ()), getattr(getattr(s, "mesh", None), "shape_tuple", ()))
            for s in (*boundary.in_shardings(()), *boundary.out_shardings)
        ]
        contents = digest(
            contents_of(closed.jaxpr),
            constants_of(x for x in closed.consts if not isinstance(x, jax.Ref)),
            (shardings, [sorted(side) for side in boundary.pinned]),
            (list(map(str, boundary.in_layouts)), list(map(str, boundary.out_layouts))),
            (boundary.donated, sorted(boundary.feeds.items()), boundary.names),
            (sorted(boundary.options.items()), scopes_of(all_equations(closed.jaxpr.eqns))),
        )
        return Identity(contents, signature=_signature_of((*closed.in_avals, *closed.out_avals)))

    def search(self, variant: str) -> StepSearch:
        if variant not in self._searches:
            options, always = self.request.options, self.request.offload is True
            variants = Variants(
                self.boundary,
                options,
                offloads=self._offloads,
                rewrites=bool(variant),
                always_skips=variant == SKIPPING,
            )
            original = self.search("") if variant else None
            self._searches[variant] = StepSearch(variants, always, original, variant)
        return self._searches[variant]

    def searches(self) -> Iterator[StepSearch]:
        yield (first := self.search(REWRITTEN))
        # The compiler may refuse a fused kernel, as it does for a sharded sequence. And written
        # out, attention can be sliced along its queries.
        if first.faults or first.variants.fuses:
            yield self.search("")

    def _skipping(self, search: Search, found: Trial, limit: int, host: float) -> Trial:
        if not self.request.options.skip_masked:
            return found
        if found.choice.mode == AS_WRITTEN:
            return with_skipping(search, found, limit, host)
        skips = any(gradient.skips for gradient in search.gradients)
        other = self.search(SKIPPING).within(limit, host) if skips else None
        return other if other and other.seconds <= MOST_SLOWER * found.seconds else found

    def release(self) -> None:
        """Frees the programs that were tried."""
        for search in self._searches.values():
            search.release()

    def _surroundings(self) -> Hashable:
        return self.target.name, len(self.target.hardware), self._capacity

    def _plain_flops(self) -> int:
        return flops(self.boundary.closed.jaxpr)

    def _limit(self, budget: Budget) -> int | None:
        if budget.size is not None:
            self.search(REWRITTEN).expect_to_fit(budget.size)
            return budget.size
        limit = super()._limit(budget)
        return limit if limit is None else int(min(limit, self._capacity))

    def _baseline_figures(self) -> dict[str, Any]:
        return super()._baseline_figures() if self.search("").has_baseline else _NO_BASELINE

    def _with_baseline(self, record: Record) -> Record:
        """A plan with the plain step's figures, which only a report may need."""
        key = self._identity, self._surroundings(), toolchain(), PLAIN
        if (plain := cache.look_up(key)) is None:
            cache.keep(key, plain := self.as_record(self.baseline, self.baseline.memory))
        return dataclasses.replace(
            record, baseline_memory=plain.memory, baseline_seconds=plain.seconds
        )

    def _floor(self, least: Trial) -> Floor:
        return floor_of(self.search(least.variant or REWRITTEN).variants, least, self.request)

    def _refusal(self, budget: Budget, limit: int | None, host: float, least: Trial) -> Exception:
        """The error for the host, if more of it would do, and else for the card."""
        search, lean = self.search(least.variant or REWRITTEN), None
        if host < math.inf:
            with search.dropping():
                lean = least if limit is None else search.leanest(limit)
        if lean is None:
            return super()._refusal(budget, limit, host, least)

        def held() -> Iterator[str]:
            places = Description(search.variants, lean.choice).places()
            return (f"{format_size(n * search.per_host)}: {name}" for name, _, n in places if n)

        return refusal_of_the_host(self.request, self.host, lean.host, described(held))

    def choose(self, *, afresh: bool = False) -> Record:
        budget, target, host = self.request.memory, self.target, self.host.size
        if budget.word == "auto":
            budget = dataclasses.replace(budget, size=target.free_memory(-self._on_card), word=None)
        elif budget.size is not None:
            target.check_memory(budget.size, str(budget))
        # What is free on the host changes from run to run, and seldom changes the plan.
        try:
            found = self.find(budget, afresh=afresh)
        except BudgetError:
            if host == math.inf:
                raise
            found = None
        if found is None or found.host_memory > host:
            found = self.find(budget, host, afresh=afresh)
        if budget.word == "min":
            target.check_memory(found.memory, f"The least memory, {format_size(found.memory)},")
        return found

    def from_file(self, saved: Record) -> Record:
        """A saved plan with the compiler's figures here, or a new one if it does not carry over.

        Raises:
            ValueError: It is for other arguments or results.
        """
        # Format 2 counts the state that an NNX step passes through unchanged among its results.
        whole = _signature_of((*self.boundary.closed.in_avals, *self.boundary.result_avals))
        if saved._identity.signature not in (self._identity.signature, whole):
            raise ValueError(
                "This plan doesn't match the step that it is applied to: the shapes or dtypes of "
                "its arguments or results differ from those it was made for. Use jaxckpt.jit, "
                "which plans for each shape."
            )
        asked = self.request.memory
        if asked.size is not None:
            self.target.check_memory(asked.size, f"The plan's {asked}")
        # With "auto", the limit is what this device has free, whatever the plan's own had.
        free = self.target.free_memory(-self._on_card) if asked.word == "auto" else math.inf
        if free < saved.memory:
            saved = dataclasses.replace(saved, budget=free)
        bare = Record(**{f.name: getattr(saved, f.name) for f in dataclasses.fields(Record)})
        found = self.verified(bare, self.host.size)
        places = {(each._identity, each._toolchain, each.device) for each in (saved, found)}
        return found if len(places) == 1 else dataclasses.replace(found, **_NO_BASELINE)

    def compiled_to_run(self, record: Record) -> Record:
        """A plan, compiled as it will run and checked again. If it fails that, another is found."""
        while self.runs:
            trial = self.trial_of(record)
            if trial.fits(record.budget, self.host.size):
                return dataclasses.replace(record, **self.figures(trial))
            # The trial now has this figure, so the search won't choose it again for this limit.
            record = self.choose(afresh=True)
        return record

    def trial_of(self, record: Record) -> Trial:
        """The trial of a plan's choice, compiled as it will run."""
        return self.search(record._variant).adopt(record._choice or PLAIN, record.budget)

    def describe(self, record: Record) -> StepRecord:
        """A plan, with what it does in the user's terms."""
        choice, variants = record._choice or PLAIN, self.search(record._variant).variants
        description = Description(variants, choice)
        said: dict[str, Any] = {"actions": described(description.actions)}
        with tolerating("The plain step can't be measured"):
            record = record if record.baseline_seconds is not None else self._with_baseline(record)
        with tolerating("A plan can't be described in full"):
            said["_places"] = argument_places(variants, variants.program(choice).hosted)
            if choice != PLAIN:
                said |= {"_places": description.places(), "_timeline": description.timeline()}
        return StepRecord(**record.fields() | said, _signature=self._signature)


def _signature_of(avals: Sequence[Any]) -> str:
    return digest([(getattr(a, "shape", ()), str(getattr(a, "dtype", a))) for a in avals])
