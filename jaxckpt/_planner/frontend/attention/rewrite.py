"""A program with fused kernels in the place of its written-out attention."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax import numpy as jnp
from jax.core import eval_jaxpr
from jax.extend.core import Jaxpr

from jaxckpt._base.compat import inner_jaxprs
from jaxckpt._base.jaxprs import inner_consts
from jaxckpt._base.sources import source_line
from jaxckpt._planner.frontend.attention.kernel import Implementation, Kernel
from jaxckpt._planner.frontend.attention.readings import recalled
from jaxckpt._planner.frontend.attention.sites import Site, find
from jaxckpt._planner.frontend.attention.terms import Op, Replacement, evaluated, terms_of
from jaxckpt._planner.frontend.attention.views import arranged, flat
from jaxckpt._planner.frontend.program import Program, differentiate
from jaxckpt._planner.ir.ops.kernels import FUSED_SCOPE

_TITLES = {"cudnn": "cuDNN's fused kernel", "xla": "jax.nn.dot_product_attention"}


class Fusion:
    """The attention of a program that one implementation can take over."""

    def __init__(self, program: Program, implementation: Implementation) -> None:
        self._program = program
        self._implementation: Implementation = implementation
        self._block = None if program.forward is None else terms_of(program.forward)
        sites, refused = find(self._block, recalled(program.readings)) if self._block else ([], [])
        obstacles = [(site, site.kernel.obstacle(implementation)) for site in sites]
        self._sites = [site for site, obstacle in obstacles if not obstacle]
        self._refused = refused + [(site.op, why) for site, why in obstacles if why]

    @property
    def kernels(self) -> list[Kernel]:
        """The distinct calls."""
        return list(dict.fromkeys(site.kernel for site in self._sites))

    def done(self) -> list[str]:
        """What is replaced, in words."""
        title = _TITLES[self._implementation]
        return _counted(
            f"runs the attention at {_line(site.op)} as {title} ({site.kernel})"
            for site in self._sites
        )

    def left(self) -> list[str]:
        """What is not, and why."""
        return _counted(
            f"leaves the attention at {_line(op)} as written: {why}" for op, why in self._refused
        )

    def program(self) -> Program:
        """The rewritten program, on the same inputs."""
        program, block = self._program, self._block
        assert block
        replaced = {
            site.op: Replacement(functools.partial(_fused, site, self._implementation), site.ins)
            for site in self._sites
        }
        loss = functools.partial(evaluated, block, replaced)
        traced = jax.make_jaxpr(loss)(*(term.aval for term in block.inputs))
        fused, read = differentiate(traced.jaxpr, program.parameters, with_value=program.with_value)
        extra = [*traced.consts, *read]
        step = _on_inputs_of(program, fused.step, extra) if extra or program.hoisted else fused.step
        return Program(program.loss, step, program.parameters, fused.flops)


def _on_inputs_of(program: Program, step: Jaxpr, extra: Sequence[Any]) -> Jaxpr:
    """A rewritten step, which takes `extra` values before its cotangent, on the original's inputs.

    Both have inputs for the constants of inner calls, as differentiation hoists some of those, and
    for what derivative rules close over, which they meet in the same order.
    """
    assert program.forward is not None
    avals: list[Any] = [var.aval for var in program.step.invars]
    own, constants = len(avals) - 1 - len(program.hoisted), set(_constants(program.forward))
    places = {key: i for i, key in enumerate(program.hoisted, own) if key in constants}
    theirs = [i for i, key in enumerate(program.hoisted, own) if key not in constants]
    ours = [x for x in extra if id(x) not in constants]
    if [(x.shape, x.dtype) for x in ours] != [(avals[i].shape, avals[i].dtype) for i in theirs]:
        raise TypeError("its derivative rules read other values the second time")
    places.update(zip(map(id, ours), theirs, strict=True))

    def adapted(*inputs: Any) -> list[Any]:
        given = (inputs[places[id(x)]] if id(x) in places else _inside(x) for x in extra)
        return eval_jaxpr(step, (), *inputs[:own], *given, inputs[-1])

    return jax.make_jaxpr(adapted)(*avals).jaxpr


def _constants(jaxpr: Jaxpr) -> Iterator[int]:
    """The `id` of each constant of each program that it calls."""
    for eqn in jaxpr.eqns:
        yield from map(id, inner_consts(eqn.params.values()))
        for inner in inner_jaxprs(eqn):
            yield from _constants(inner)


def _inside(constant: Any) -> Any:
    """A constant stays inside a call, or it would become an input."""
    return jax.jit(lambda: constant)()


def _fused(site: Site, implementation: Implementation, *arrays: Any) -> Any:
    result, kernel = site.op.outs[0].aval, site.kernel
    (batch, queries, heads, _), (_, keys, _, _), (*_, size) = (dims for _, dims in site.operands)

    def attend(*arrays: Any) -> Any:
        q, k, v = (
            arranged(x, view.dims, wanted, jnp).astype(kernel.dtype)
            for x, (view, wanted) in zip(arrays, site.operands, strict=False)
        )
        masks = []
        for x, (view, value, _) in zip(arrays[3:], site.conditions, strict=True):
            axes = {digit.axis for digit in flat(view.dims)}
            # The kernel broadcasts a mask over all examples or all heads, and over nothing else.
            varied = (dim * any(digit.axis in axes for digit in dim) for dim in (batch, heads))
            masks.append(
                arranged(jnp.asarray(x) == value, view.dims, (*varied, queries, keys), jnp)
            )
        mask = functools.reduce(jnp.logical_and, masks) if masks else None
        with jax.named_scope(FUSED_SCOPE):
            out = _attend(kernel, implementation, q, k, v, mask)
        return arranged(out, (batch, queries, heads, size), site.result, jnp).astype(result.dtype)

    if result.sharding.mesh.explicit_axes:
        # cuDNN's primitives have no rule for sharded types, so the compiler is left to choose.
        with jax.sharding.use_abstract_mesh(result.sharding.mesh):
            return jax.sharding.auto_axes(attend, out_sharding=result.sharding)(*arrays)
    return attend(*arrays)


# Layers share one trace.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _attend(kernel: Kernel, implementation: Implementation, *arrays: Any) -> Any:
    return kernel.attend(implementation, *arrays)


def _line(op: Op) -> str:
    return str(source_line(op.origin) or "an unknown line")


def _counted(lines: Any) -> list[str]:
    counts = collections.Counter(lines).most_common(3)
    return [f"{line}, in {count} places" if count > 1 else line for line, count in counts]
