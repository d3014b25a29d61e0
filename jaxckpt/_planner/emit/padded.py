"""A step that skips dead rows, if its batch has enough of them."""

import collections
import functools
import operator
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp

from jaxckpt._base.quirks import Quirks
from jaxckpt._planner.emit import buffers
from jaxckpt._planner.emit.buffers import Env
from jaxckpt._planner.emit.machine import Machine
from jaxckpt._planner.emit.masks import Masks
from jaxckpt._planner.emit.rows import full_or_padded, live_rows
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.padded import Padded
from jaxckpt._planner.ir.schedule import Schedule
from jaxckpt._planner.masks.skipping import skipping_of


def run_padded(graph: Graph, full: Schedule, padded: Padded, env: Env, quirks: Quirks) -> Env:
    """The outputs and the gradients of a step, whose inputs and cotangent are in `env`."""
    results = list(dict.fromkeys((*graph.step.outputs, *graph.step.gradients)))
    masks = Masks.of(skipping_of(graph, padded), env, quirks)

    def run(schedule: Schedule, masks: Masks | None) -> list[Any]:
        own, machine = dict(env), Machine(quirks, looped=not padded.always, masks=masks)
        machine.run(graph, (*schedule.forward, *schedule.backward), own, results)
        return [buffers.typed(graph, v, own[v]) for v in results]

    skip = functools.partial(run, padded.schedule, masks)
    if padded.always:
        return dict(zip(results, skip(), strict=True))
    share = live_share(masks)
    if axes := tuple(sorted(buffers.varying(share))) or _unchecked_axes():
        # Either branch may have sums over the devices, so all of them must take the same.
        share = lax.pmax(share, axes)
    found = full_or_padded(share <= padded.most_live, lambda: run(full, None), skip)
    return dict(zip(results, found, strict=True))


def _unchecked_axes() -> tuple[Any, ...]:
    """The axes of a `shard_map` whose types don't say what differs between devices."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    is_checked = manual and buffers.varying(lax.axis_index(manual[0]))
    return () if is_checked else tuple(manual)


def live_share(masks: Masks) -> Any:
    """The share of the step's arithmetic that this batch needs."""
    flops, arrays = collections.Counter[Any](), dict[Any, Any]()
    for _, count, rows, wanted in masks.skipping.work:
        key = rows and (rows.extents, *map(frozenset, wanted))
        flops[key] += count
        if key not in arrays:
            arrays[key] = live_rows(rows, wanted, masks).mean(dtype=jnp.float32) if rows else 1.0
    total = flops.total()
    return functools.reduce(operator.add, (arrays[key] * (n / total) for key, n in flops.items()))
