"""The axes of a Pallas kernel's grid along which its steps are independent.

Step `i` of such an axis gets block `i` of each result, and block `i` or all of each operand, and
can't tell which step it is. A shorter grid on those blocks alone then computes the same.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

from jaxckpt._base.private.classes import block_extent
from jaxckpt._planner.ir.ops.record import Site, Split


def splits(site: Site) -> list[Split]:
    return list(_batch_axes(site.node.eqn))


def pieces(site: Site, split: Split) -> int:
    """A slice takes whole blocks."""
    return site.params["grid_mapping"].grid[_batch_axes(site.node.eqn)[split]]


def resize(old: Site, new: Site) -> dict[str, Any]:
    mapping, estimate = old.params["grid_mapping"], old.params["cost_estimate"]
    grid = list(mapping.grid)
    for split, g in _batch_axes(old.node.eqn).items():
        axis = split.outs[0] or 0
        grid[g] = grid[g] * new.outs[0][axis] // old.outs[0][axis]
    shapes = (*new.ins[mapping.num_index_operands :], *new.outs)
    blocks = (
        dataclasses.replace(block, array_aval=block.array_aval.update(shape=shape))
        for block, shape in zip(mapping.block_mappings, shapes, strict=True)
    )
    if estimate:
        now, was = math.prod(grid), math.prod(mapping.grid)
        figures = dataclasses.asdict(estimate).items()
        estimate = type(estimate)(**{name: figure * now // was for name, figure in figures})
    results = zip(old.params["out_avals"], new.outs, strict=True)
    return {
        "grid_mapping": dataclasses.replace(mapping, grid=(*grid,), block_mappings=(*blocks,)),
        "out_avals": tuple(aval.update(shape=shape) for aval, shape in results),
        "cost_estimate": estimate,
    }


@functools.lru_cache(maxsize=256)
def _batch_axes(eqn: Any) -> dict[Split, int]:
    """Each split of a call, with its axis of the grid."""
    mapping, found = eqn.params["grid_mapping"], {}
    given = mapping.num_index_operands + mapping.num_inputs
    if eqn.params.get("mesh") is not None or len(eqn.invars) != given or not eqn.outvars:
        return {}  # It runs on several cores, or has refs or a grid of computed size.
    for g, steps in enumerate(mapping.grid):
        axes = [_array_axis(block, g, steps) for block in mapping.block_mappings]
        ins = (*[None] * mapping.num_index_operands, *axes[: mapping.num_inputs])
        outs = tuple(axes[mapping.num_inputs :])
        aliased = all(ins[i] == outs[o] for i, o in eqn.params["input_output_aliases"])
        if steps > 1 and -1 not in axes and None not in outs and aliased and _is_blind(eqn, g):
            found[Split(ins, outs)] = g
    return found


def _array_axis(block: Any, g: int, steps: int) -> int | None:
    """The axis whose blocks follow the grid's, None if the steps share them, or else -1."""
    index_map = getattr(block.index_map_jaxpr, "jaxpr", block.index_map_jaxpr)
    step = index_map.invars[g]
    axes = [d for d, var in enumerate(index_map.outvars) if var is step]
    if len(axes) > 1 or any(var is step for eqn in index_map.eqns for var in eqn.invars):
        return -1
    for d in axes:
        tiled = block_extent(block.block_shape[d]) * steps == block.array_aval.shape[d]
        return d if tiled and len(index_map.outvars) == len(block.array_aval.shape) else -1
    return None


def _is_blind(eqn: Any, g: int) -> bool:
    """Whether the kernel neither asks for its step along an axis, nor keeps scratch across it."""
    mapping = eqn.params["grid_mapping"]
    if g in mapping.vmapped_dims:
        return True
    own = g - sum(d < g for d in mapping.vmapped_dims)
    semantics = getattr(eqn.params["compiler_params"], "dimension_semantics", None)
    if mapping.scratch_avals and not (semantics and "parallel" in str(semantics[own]).lower()):
        return False
    bodies = (eqn.params["jaxpr"], *(block.index_map_jaxpr for block in mapping.block_mappings))
    return not any(
        inner.primitive.name == "axis_index"
        or (inner.primitive.name in ("program_id", "num_programs") and inner.params["axis"] == own)
        for inner in _equations(bodies)
    )


def _equations(value: Any) -> Iterator[Any]:
    """Those of each program in a parameter, at any depth."""
    if isinstance(value, tuple | list):
        for item in value:
            yield from _equations(item)
    for eqn in getattr(value, "eqns", ()):
        yield eqn
        yield from _equations(tuple(eqn.params.values()))
