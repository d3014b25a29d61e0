"""A scan, while loop, `cond` or `shard_map` that is not opened yet, in one form for all four.

Its body is a list of calls, which meet each other and the outside at ports. So one body can take in
another. For `final, ys = scan(f, initial, xs)`, where `f` closes over `w`, there is one call:

    f: WHOLE w, ENTER final, PART xs  ->  LEAVE final, PART ys
"""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from jaxckpt._base.private.equations import scan_arity
from jaxckpt._planner.ir.graph import COND, SCAN, SHARD_MAP, WHILE, Node

KINDS = (SCAN, WHILE, COND, SHARD_MAP)
# The parameters on which two nodes must agree to share a body.
_LAYOUT = {
    SCAN: ("length", "reverse"),
    SHARD_MAP: ("mesh", "newly_manual_axes", "check_vma"),
    COND: ("branches_platforms",),
    WHILE: (),
}
# The parameter under which a node holds a body that is no longer its primitive's.
_CHANGED = "changed body"


class Role(enum.Enum):
    """How a body meets a value."""

    WHOLE = "as it is outside"
    PART = "one step's row, or one device's shard"
    ENTER = "a carry before a step"
    LEAVE = "a carry after a step"
    TEST = "whether a while loop goes on"


class Port(NamedTuple):
    """A value outside, as a body sees it. A carry goes by its final value."""

    role: Role
    value: int
    spec: Any = None


TEST = Port(Role.TEST, -1)


class BodyCall(NamedTuple):
    """A jaxpr between ports. With no `program`, it hands its operands on. None drops a result."""

    program: Any
    ins: tuple[Port, ...]
    outs: tuple[Port | None, ...]
    origin: Any

    def through(self, change: Callable[[Port], Port]) -> "BodyCall":
        outs = tuple(port and change(port) for port in self.outs)
        return self._replace(ins=tuple(map(change, self.ins)), outs=outs)

    def without(self, dropped: Callable[[Port], bool]) -> "BodyCall":
        """The call with some of its results dropped."""
        return self._replace(outs=tuple(None if p and dropped(p) else p for p in self.outs))


class Control(NamedTuple):
    """What a node of control flow does.

    Attributes:
        parts: The calls of a scan's or `shard_map`'s body, of each branch, or of a test and a step.
        carries: For each carry's final value, its initial one.
        results: What it gives besides those.
        choice: The index of a `cond`.
    """

    parts: tuple[tuple[BodyCall, ...], ...]
    carries: Mapping[int, int]
    results: tuple[Port, ...]
    choice: tuple[int, ...] = ()

    @property
    def reads(self) -> list[Port]:
        """All that it reads from outside."""
        found = list(_each(Role.WHOLE, (*self.choice, *self.carries.values())))
        for calls in self.parts:
            made: set[Port | None] = set()
            for call in calls:
                found += (p for p in call.ins if p.role is not Role.ENTER and p not in made)
                made.update(call.outs)
        return list(dict.fromkeys(found))

    def renamed(self, values: Mapping[int, int]) -> "Control":
        def change(port: Port) -> Port:
            return port._replace(value=values.get(port.value, port.value))

        return Control(
            tuple(tuple(call.through(change) for call in calls) for calls in self.parts),
            {values.get(a, a): values.get(b, b) for a, b in self.carries.items()},
            tuple(map(change, self.results)),
            tuple(values.get(v, v) for v in self.choice),
        )


def control_of(node: Node) -> Control:
    """The body of a node whose op is one of `KINDS`."""
    if is_changed(node):
        # The node may have been copied since, onto other values.
        control, values = node.params[_CHANGED]
        return control.renamed(dict(zip(values, node.ends, strict=True)))
    return {SCAN: _scan, WHILE: _while, COND: _cond, SHARD_MAP: _shard_map}[node.op](node)


def with_control(node: Node, control: Control) -> Node:
    """A node with another body. Its primitive can't run that, so it must be opened."""
    ins = tuple(dict.fromkeys(port.value for port in control.reads))
    outs = (*control.carries, *(port.value for port in control.results))
    params = {**node.params, _CHANGED: (control, (*ins, *outs))}
    return dataclasses.replace(node, ins=ins, outs=outs, params=params)


def is_changed(node: Node) -> bool:
    return _CHANGED in node.params


def runs_alike(a: Node, b: Node) -> bool:
    """Whether two nodes take the same steps, the same branch, or the same devices."""
    if a.op != b.op or any(a.params.get(key) != b.params.get(key) for key in _LAYOUT[a.op]):
        return False
    if a.op != COND:
        return True
    return a.ins[0] == b.ins[0] and len(a.params["branches"]) == len(b.params["branches"])


def _each(role: Role, values: Iterable[int]) -> tuple[Port, ...]:
    return tuple(Port(role, v) for v in values)


def _scan(node: Node) -> Control:
    consts, count = scan_arity(node.eqn)
    finals, ys = node.outs[:count], _each(Role.PART, node.outs[count:])
    ins = (
        *_each(Role.WHOLE, node.ins[:consts]),
        *_each(Role.ENTER, finals),
        *_each(Role.PART, node.ins[consts + count :]),
    )
    step = BodyCall(node.params["jaxpr"], ins, (*_each(Role.LEAVE, finals), *ys), node.origin)
    return Control(((step,),), dict(zip(finals, node.ins[consts:], strict=False)), ys)


def _while(node: Node) -> Control:
    params, state = node.params, _each(Role.ENTER, node.outs)
    tested = params["cond_nconsts"]
    fixed = tested + params["body_nconsts"]
    consts = _each(Role.WHOLE, node.ins[:fixed])
    test = BodyCall(params["cond_jaxpr"], (*consts[:tested], *state), (TEST,), node.origin)
    leaving = _each(Role.LEAVE, node.outs)
    step = BodyCall(params["body_jaxpr"], (*consts[tested:], *state), leaving, node.origin)
    return Control(((test,), (step,)), dict(zip(node.outs, node.ins[fixed:], strict=True)), ())


def _cond(node: Node) -> Control:
    ins, outs = _each(Role.WHOLE, node.ins[1:]), _each(Role.WHOLE, node.outs)
    parts = tuple((BodyCall(branch, ins, outs, node.origin),) for branch in node.params["branches"])
    return Control(parts, {}, outs, node.ins[:1])


def _shard_map(node: Node) -> Control:
    ins, outs = (
        tuple(Port(Role.PART, v, spec) for v, spec in zip(values, node.params[key], strict=True))
        for values, key in ((node.ins, "in_specs"), (node.outs, "out_specs"))
    )
    return Control(((BodyCall(node.params["jaxpr"], ins, outs, node.origin),),), {}, outs)
