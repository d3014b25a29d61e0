"""How to read and write what each type of object holds.

An object is a few parts, each of one `Holder`: an instance of a list subclass has items, a
`__dict__` and a class. Parts are reached through the base types' own methods, so that no
`__setattr__`, `__setitem__` or constructor of the user's runs a second time, and frozen objects
need no special case.
"""

import collections
import contextvars
import dataclasses
import functools
import gc
import pickle
import queue
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state

from jaxckpt._values.code import package_of

Held = Sequence[Any]

# What Flax marks its objects with, to refuse changes that a JAX transform would lose.
Stamp: type = type(get_opaque_trace_state())
MISSING = object()
# Larger NumPy arrays are not copied, so changes to them are neither noticed nor undone.
LARGEST_WATCHED_ARRAY = 4 * 2**20


@dataclasses.dataclass(frozen=True, eq=False)
class Holder:
    """One way of holding values.

    Attributes:
        read: Lists the values held.
        write: Changes the object in place, given what it holds and what it is to hold.
        rebuild: For an immutable object, makes a copy that holds other values.
        label: Writes the path to the value at an index, such as `["key"]` or `.field`.
        by_value: `read` gives a copy of plain data, which is compared with `==`.
    """

    read: Callable[[Any], Held]
    write: Callable[[Any, Held, Held], None] | None = None
    rebuild: Callable[[Any, Held], Any] | None = None
    label: Callable[[Any, Held, int], str] = lambda obj, held, index: ""
    by_value: bool = False


def _position(obj: Any, held: Held, index: int) -> str:
    return f"[{index}]"


def pairs(held: Held) -> dict[Any, Any]:
    """A mapping's contents, which are read as all its keys and then all its values."""
    half = len(held) // 2
    return dict(zip(held[:half], held[half:], strict=True))


def _mapping(items: Callable[[Any], Any], put: Any, drop: Any, label: str) -> Holder:
    def read(obj: Any) -> Held:
        copy = items(obj)
        return [*copy, *copy.values()]

    def write(obj: Any, old: Held, new: Held) -> None:
        before, after = pairs(old), pairs(new)
        kept = [key for key in before if key in after]
        # Keys are taken out only to restore their order: the object may be a module's globals.
        in_order = isinstance(obj, type) or kept == list(after)[: len(kept)]
        for key in list(before):
            if key not in after or not in_order:
                drop(obj, key)
                del before[key]
        for key, value in after.items():
            if before.get(key, MISSING) is not value:
                put(obj, key, value)

    return Holder(read, write, label=lambda _, held, i: label.format(held[i % (len(held) // 2)]))


def _dict(base: Any, items: Callable[[Any], Any], label: str = "[{!r}]") -> Holder:
    return _mapping(items, base.__setitem__, base.__delitem__, label)


def _sequence(base: Any) -> Holder:
    def write(obj: Any, old: Held, new: Held) -> None:
        for index, (before, after) in enumerate(zip(old, new, strict=False)):
            if before is not after:
                base.__setitem__(obj, index, after)
        for _ in old[len(new) :]:
            base.pop(obj)
        base.extend(obj, new[len(old) :])

    return Holder(lambda obj: list(base.__iter__(obj)), write, label=_position)


def _fields(*descriptors: Any) -> Holder:
    """Slots, and the attributes of built-in types."""

    def get(descriptor: Any, obj: Any) -> Any:
        try:
            return descriptor.__get__(obj)
        except (AttributeError, ValueError):  # An empty slot, an empty cell.
            return MISSING

    def write(obj: Any, old: Held, new: Held) -> None:
        for descriptor, before, after in zip(descriptors, old, new, strict=True):
            if after is MISSING and before is not MISSING:
                descriptor.__delete__(obj)
            elif after is not before:
                descriptor.__set__(obj, after)

    return Holder(
        lambda obj: [get(descriptor, obj) for descriptor in descriptors],
        write,
        label=lambda _, held, i: f".{descriptors[i].__name__}",
    )


def _attributes(base: type, *names: str) -> Holder:
    return _fields(*(vars(base)[name] for name in names))


def _data(get: Callable[[Any], Any], put: Callable[[Any, Any], Any]) -> Holder:
    return Holder(lambda obj: [get(obj)], lambda obj, _, new: put(obj, new[0]), by_value=True)


def _write_set(obj: Any, old: Held, new: Held) -> None:
    set.clear(obj)
    set.update(obj, new)


def _rebuild_tuple(obj: Any, held: Held) -> Any:
    copy = tuple.__new__(type(obj), held)
    if type(obj).__dictoffset__:
        object.__setattr__(copy, "__dict__", vars(obj))
    return copy


def _write_partial(obj: Any, old: Held, new: Held) -> None:
    functools.partial.__setstate__(obj, (*new, vars(obj)))  # pyright: ignore[reportAttributeAccessIssue]


def _write_objects(array: Any, old: Held, new: Held) -> None:
    for index, value in zip(np.ndindex(array.shape), new, strict=False):
        array[index] = value


def _array_bytes(array: Any) -> bytes | None:
    watched = array.flags.writeable and array.nbytes <= LARGEST_WATCHED_ARRAY
    return np.ndarray.tobytes(array) if watched and not array.dtype.hasobject else None


def _write_array(array: Any, data: bytes | None) -> None:
    if data is not None and len(data) == array.nbytes and array.flags.writeable:
        np.copyto(array, np.frombuffer(data, array.dtype).reshape(array.shape))


def _write_variable(variable: Any, old: Held, new: Held) -> None:
    # Only the token from the first `set` could make the variable unset again.
    variable.set(None if new[0] is MISSING else new[0])


def _queued(items: Any) -> Held:
    """What a `SimpleQueue` holds, read without taking anything out from under another thread."""
    held = [x for x in _referents(items) if x is not getattr(items, "__dict__", MISSING)]
    if sys.version_info < (3, 13):  # A list, whose first places may have been read already.
        held = held[-1]
    return held[max(len(held) - queue.SimpleQueue.qsize(items), 0) :]


def _write_queue(items: Any, old: Held, new: Held) -> None:
    for _ in old:
        queue.SimpleQueue.get_nowait(items)
    for value in new:
        queue.SimpleQueue.put(items, value)


def _referents(obj: Any) -> Held:
    return [x for x in gc.get_referents(obj) if x is not type(obj)]


def _behind_proxy(proxy: Any) -> Held:
    try:
        return [getattr(proxy.__repr__, "__self__", None)]
    except ReferenceError:
        return []


def _instance_dict(obj: Any) -> Held:
    getter = threading.local if isinstance(obj, threading.local) else object
    try:
        return [getter.__getattribute__(obj, "__dict__")]
    except AttributeError:
        return []


# An array or a stamp: what a snapshot looks for.
LEAF = Holder(lambda obj: ())
# Built-in objects such as iterators, views and generators can be looked into, but not changed.
SEALED = Holder(_referents, label=lambda obj, held, i: f"<{type(obj).__name__}>")
# A memo may forget: its function then makes the value again.
MEMO = Holder(
    lambda obj: [x for x in _referents(obj) if not callable(x) and x is not vars(obj)],
    lambda obj, old, new: obj.cache_clear(),
)
DICT = _dict(dict, lambda obj: dict(dict.items(obj)))
# The commonest object of all, read without the detour that a subclass needs.
_PLAIN_DICT = dataclasses.replace(DICT, read=lambda obj: [*obj, *obj.values()])
GLOBALS = _dict(dict, dict.copy, ".{}")
CLASS = _mapping(lambda cls: vars(cls).copy(), type.__setattr__, type.__delattr__, ".{}")
BASES = Holder(lambda cls: cls.__bases__, label=lambda obj, held, i: f".__bases__[{i}]")
ARRAY_DATA = _data(_array_bytes, _write_array)
INSTANCE_DICT = Holder(
    _instance_dict, lambda obj, _, new: object.__setattr__(obj, "__dict__", *new)
)

_TYPE = Holder(lambda obj: [type(obj)], label=lambda *_: ".__class__")
_WRAPPED = Holder(lambda obj: [getattr(obj, "__wrapped__", None)], label=lambda *_: ".__wrapped__")
_BY_BASE: dict[type, tuple[Holder, ...]] = {
    dict: (DICT,),
    collections.OrderedDict: (
        _dict(collections.OrderedDict, lambda obj: dict(collections.OrderedDict.items(obj))),
    ),
    collections.defaultdict: (DICT, _attributes(collections.defaultdict, "default_factory")),
    list: (_sequence(list),),
    collections.deque: (_sequence(collections.deque),),
    queue.SimpleQueue: (Holder(_queued, _write_queue, label=_position),),
    set: (Holder(lambda obj: list(set.__iter__(obj)), _write_set),),
    tuple: (
        Holder(lambda obj: list(tuple.__iter__(obj)), rebuild=_rebuild_tuple, label=_position),
    ),
    slice: (Holder(lambda s: [s.start, s.stop, s.step], rebuild=lambda _, held: slice(*held)),),
    types.CellType: (_attributes(types.CellType, "cell_contents"),),
    types.FunctionType: (
        _attributes(types.FunctionType, "__defaults__", "__kwdefaults__"),
        Holder(
            lambda f: f.__closure__ or (), label=lambda f, _, i: f".{f.__code__.co_freevars[i]}"
        ),
    ),
    types.MethodType: (
        Holder(
            lambda method: [method.__func__, method.__self__],
            rebuild=lambda _, held: types.MethodType(*held),
            label=lambda obj, held, i: ("", ".__self__")[i],
        ),
    ),
    functools.partial: (
        Holder(
            lambda p: [vars(functools.partial)[n].__get__(p) for n in ("func", "args", "keywords")],
            _write_partial,
            label=lambda obj, held, i: (".func", ".args", ".keywords")[i],
        ),
    ),
    type(functools.cache(len)): (MEMO,),
    BaseException: (_attributes(BaseException, "args"),),
    weakref.ref: (Holder(lambda ref: [weakref.ref.__call__(ref)], label=lambda *_: "()"),),
    **dict.fromkeys(weakref.ProxyTypes, (Holder(_behind_proxy),)),
    threading.local: (Holder(_instance_dict),),
    contextvars.ContextVar: (Holder(lambda variable: [variable.get(MISSING)], _write_variable),),
    np.ndarray: (
        Holder(
            lambda a: list(a.flat) if a.dtype == object else (), _write_objects, label=_position
        ),
        ARRAY_DATA,
    ),
    bytearray: (_data(bytes, lambda obj, data: bytearray.__setitem__(obj, slice(None), data)),),
    random.SystemRandom: (),
    random.Random: (_data(random.Random.getstate, random.Random.setstate),),
    np.random.Generator: (Holder(lambda rng: [rng.bit_generator]),),
    np.random.BitGenerator: (
        _data(
            lambda bits: pickle.dumps(bits.state),
            lambda bits, state: setattr(bits, "state", pickle.loads(state)),
        ),
    ),
    np.random.RandomState: (
        _data(
            lambda rng: pickle.dumps(rng.get_state(legacy=False)),
            lambda rng, state: rng.set_state(pickle.loads(state)),
        ),
    ),
}
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, object})
_NEVER_OPENED = (
    *(np.generic, np.dtype, np.ufunc, types.CodeType, types.FrameType, types.TracebackType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, dataclasses.Field),
)
# The process's machinery, which other threads change and which must never be rolled back.
_MACHINERY = frozenset(
    {"_abc", "_io", "_pytest", "asyncio", "concurrent", "io", "logging", "multiprocessing"}
    | {"pluggy", "socket", "threading", "torch", "tqdm", "typing", "IPython", "ipykernel"}
)
_BUILT_IN = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE: no class statement sets it.


@functools.lru_cache(maxsize=4096)
def kinds_of(cls: type) -> tuple[Holder, ...]:
    """The parts of an instance of `cls`. Classes and modules are the snapshot's business."""
    if issubclass(cls, Tracer | jax.Array | jax.Ref) or cls is Stamp:
        return (LEAF,)
    if cls is dict:
        return (_PLAIN_DICT,)
    package = package_of(cls.__module__)
    if cls in SCALARS or issubclass(cls, _NEVER_OPENED) or package in _MACHINERY:
        return ()
    if package in ("jax", "jaxlib") and not jax.tree_util.is_tree_node(cls):
        return (_WRAPPED,) if any("__call__" in vars(base) for base in cls.__mro__) else ()
    kinds = [INSTANCE_DICT] if cls.__dictoffset__ and not issubclass(cls, threading.local) else []
    slots = [
        descriptor
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for descriptor in vars(base).values()
        if isinstance(descriptor, types.MemberDescriptorType) and descriptor.__objclass__ is base
    ]
    if slots:
        kinds.append(_fields(*slots))
    known = next((base for base in cls.__mro__ if base in _BY_BASE), None)
    if known is not None:
        kinds += _BY_BASE[known]
    elif any(
        b.__flags__ & _BUILT_IN and b.__basicsize__ > object.__basicsize__ for b in cls.__mro__
    ):
        kinds.append(SEALED)
    return tuple(kinds) if cls.__flags__ & _BUILT_IN else (*kinds, _TYPE)
