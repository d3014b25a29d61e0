"""Whether a plan's figure still holds for the call that it is applied to."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.core import Tracer
from jax.sharding import NamedSharding

from jaxckpt._planner.devices.cards import CHIPS, kind_of
from jaxckpt._planner.devices.placement import InputShardings, sharding_of
from jaxckpt._planner.devices.target import target_of
from jaxckpt._planner.driver.fusing import CUDNN, cudnn_fault
from jaxckpt._planner.driver.planning import verified
from jaxckpt._planner.driver.programs import Planning
from jaxckpt._planner.frontend.program import is_staged
from jaxckpt._planner.store.identity import constants_of
from jaxckpt._planner.store.record import Record


def record_for(plan: Record, planning: Planning, inputs: Sequence[Any], *, loaded: bool) -> Record:
    """The plan, or its equivalent if the compiled program would not be quite the same."""
    staged, kind = is_staged(), kind_of(plan.device)
    # Under a jit, arrays that are not tracers become constants of the compiled program.
    constants = [x for x in inputs if staged and _is_constant(x)]
    shardings = [sharding for sharding in map(sharding_of, inputs) if sharding is not None]
    count = max((sharding.num_devices for sharding in shardings), default=1)
    # Tracers have no devices, and may hide their shardings. A mesh still tells its kind.
    meshes = {_kind_of_mesh(sharding) for sharding in shardings} - {None}
    here = target_of((), None, arguments=0).kind if loaded or meshes else kind
    if (
        planning.holds(plan, constants_of(constants) if staged else plan._constants)
        and (not loaded or kind in (meshes or {here}))
        and (count == device_count(plan._placement) or (staged and count == 1))
        and _visible(plan._placement, shardings)
        and not (plan._variant == CUDNN and cudnn_fault(planning.variant(CUDNN).kernels, kind))
    ):
        return plan
    named = kind if kind in meshes and kind != here and kind in CHIPS else None
    target = target_of(inputs, named, arguments=0 if staged else len(inputs))
    hidden = staged and count in (1, device_count(plan._placement))
    return verified(planning, plan, target.placed_like(plan._placement) if hidden else target)


def _is_constant(x: Any) -> bool:
    return not isinstance(x, Tracer | jax.Ref) and sharding_of(x) is None


def _kind_of_mesh(sharding: Any) -> str | None:
    if not isinstance(sharding, NamedSharding):
        return kind_of(next(iter(sharding.device_set)).device_kind)
    device = sharding.mesh.abstract_mesh.abstract_device
    return kind_of(device.device_kind) if device else None


def device_count(placement: InputShardings) -> int:
    return math.prod(dict(placement[0][1]).values()) if placement else 1


def _visible(placement: InputShardings, shardings: Sequence[Any]) -> bool:
    """Whether the specs that can be seen, if there are any, are those of a saved placement."""

    def axes(specs: Iterable[Sequence[Any]]) -> list[str]:
        named = ([(d, names) for d, names in enumerate(spec) if names] for spec in specs)
        return sorted(map(str, filter(None, named)))

    seen = axes(getattr(sharding, "spec", ()) for sharding in shardings if sharding.num_devices > 1)
    return not seen or seen == axes(spec for *_, spec in placement)
