"""Any Python value goes in, comes out and is changed as without the checkpoint.

Each case is a function of the decorator and an array. It returns everything worth comparing.
"""

import collections
import contextvars
import dataclasses
import enum
import functools
import inspect
import queue
import sys
import threading
import types
import typing
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict

from jaxckpt import checkpoint
from tests.checkpoint.compare import assert_same, identity

X = jnp.array([0.5, -1.0, 2.0])
CASES = []
LOSSES = []
LAST = None


def case(fun):
    CASES.append(fun)
    return fun


@dataclasses.dataclass
class Plain:
    value: typing.Any


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: typing.Any
    label: str = "frozen"


@dataclasses.dataclass
class Doubling:
    value: typing.Any

    def __post_init__(self):
        self.value = self.value * 2

    def __setattr__(self, name, value):
        super().__setattr__(name, value + 1)


class Pair(typing.NamedTuple):
    value: typing.Any
    label: str = "pair"

    def scaled(self, x):
        return self.value * x


class Tagged(tuple):
    def __new__(cls, value, tag):
        self = super().__new__(cls, [value])
        self.tag = tag
        return self


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Slotted:
    __slots__ = ("__hidden", "value")

    def hide(self, x):
        self.__hidden = x

    def find(self):
        return self.__hidden


class Holder:
    pass


class Mode(enum.Enum):
    FAST = 1


@case
def python_values_in(wrap, x):
    @wrap
    def f(x, flag, name, n, mode, *rest, by_keyword=False, default=True):
        assert flag is True and mode is Mode.FAST and rest == (None, {1, 2}, b"", 2**70)
        x = getattr(jax.nn, name)(x)[:n]
        return x * (2 if by_keyword else 3) * (5 if default else 7)

    return f(x, True, "relu", 2, Mode.FAST, None, {1, 2}, b"", 2**70, by_keyword=True)


@case
def host_precision(wrap, x):
    return wrap(lambda x, b, c: x / (1 - b) / float(1 - c[0]))(x, 1 - 1e-9, np.array([1 - 1e-9]))


@case
def python_values_out(wrap, x):
    return wrap(lambda x: (x, "hi", 3, 2.5, None, np.arange(2), Mode.FAST, {3}, [], {}))(x)


@case
def constants_out(wrap, x):
    return wrap(lambda x: [x * 2, jnp.asarray(1.0), jnp.int32(2), jnp.asarray(np.ones(2))])(x)


@case
def as_many_outputs_as_asked(wrap, x):
    f = wrap(lambda x, n: [x**i for i in range(n)] or None)
    return f(x, 0), f(x, 1), f(x, 3)


@case
def containers_out(wrap, x):
    @wrap
    def f(x):
        return [
            *(Plain(x + 1), Frozen(x + 2), Pair(x + 3), Doubling(x), ((x + 4,), 1)),
            *(collections.deque([x + 5], maxlen=2), collections.OrderedDict(z=x + 6, a=1)),
            *(collections.defaultdict(list, z=x + 7), types.SimpleNamespace(z=x + 8)),
            *(types.MappingProxyType({"z": x + 9}), collections.ChainMap({"z": x * 2}, {"a": 1})),
            *(collections.UserDict(z=x * 3), collections.Counter(z=x * 4), FrozenDict(z=x * 5)),
            *(AttrDict(z=x * 6), Tagged(x * 7, x * 8)),
        ]

    out = f(x)
    return out, out[5].maxlen, out[7].default_factory, out[-2].z, out[-1].tag


@case
def callables_and_views_out(wrap, x):
    @wrap
    def f(x):
        y = jnp.sin(x)
        objects = np.empty(1, object)
        objects[0] = y
        return (
            *(lambda: y, lambda z=y, *, k=-y: z * k, Pair(y).scaled, y.sum, jax.jit(lambda: y * y)),
            *(functools.partial(jnp.clip, y, max=y / 2), jax.tree_util.Partial(jnp.cos, y)),
            *(jax.vjp(jnp.sin, y)[1], {"y": y}.values(), iter([y]), (y * i for i in range(2))),
            *(slice(y), objects, ValueError(y)),
        )

    a, b, c, d, e, g, h, pull_back, *iterables, bounds, objects, error = f(x)
    called = a(), b(), c(2), d(), e(), g(), h(), pull_back(x)
    return called, [list(i) for i in iterables], bounds.stop, objects[0], error.args


@case
def order(wrap, x):
    f = wrap(lambda d: (jnp.stack(list(d.values())), {key: 2 * d[key] for key in reversed(d)}))
    return f({"z": x, "a": x**2}), f({0: x, "a": -x, None: x, (1, 2): x})


@case
def identity_in_and_out(wrap, x):
    @wrap
    def f(q, k, box):
        y, shared = q * (2 if q is k else 3), [q + 1]
        return y, y, q, box, shared, shared

    box = [x]
    out = f(x, x, box)
    return out, f(x, x + 0, box)[0], out[0] is out[1], out[2] is x, out[3] is box


@case
def mutated_arguments(wrap, x):
    @wrap
    def f(x, cache, aux, recent, ordered, groups, seen, counts, data):
        cache["k"] = x * 2
        cache["old"] = cache.pop("old") + x
        del cache["gone"]
        aux.append((x**2).sum())
        aux.reverse()
        recent.appendleft(x + 1)
        ordered["a"] = x - 1
        ordered.move_to_end("a")
        groups["new"].append((x * 3, "tag"))
        seen.add(len(seen))
        counts += 1
        data += b"x"

    state = (
        *({"old": x, "gone": 1, "same": 2}, [1], collections.deque([1, 2], maxlen=2)),
        *(collections.OrderedDict(a=1, b=2), collections.defaultdict(list), set()),
        *(np.zeros(2), bytearray()),
    )
    return f(x, *state), state


@case
def mutated_through_wrappers(wrap, x):
    logs = [[] for _ in range(7)]
    member, target = Holder(), Holder()
    wrappers = (
        *(Frozen(logs[0]), Pair(logs[1]), types.MappingProxyType({"log": logs[2]}), logs[3].append),
        *(functools.partial(list.append, logs[4]), iter([logs[5]]), (log for log in logs[6:])),
        *({member}, weakref.ref(target), queue.Queue(), queue.SimpleQueue(), threading.local()),
    )

    @wrap
    def f(x, frozen, pair, proxy, append, partial, iterator, generator, members, ref, *rest):
        for log in (frozen.value, pair.value, proxy["log"], next(iterator), next(generator)):
            log.append(jnp.sin(x))
        append(x * 2)
        partial(x * 3)
        next(iter(members)).value = x * 4
        ref().value = x * 5
        rest[0].put(x * 6)
        rest[1].put(x * 7)
        rest[2].value = x * 8

    f(x, *wrappers)
    return logs, member.value, target.value, [q.get() for q in wrappers[-3:-1]], wrappers[-1].value


@case
def attributes_of_self(wrap, x):
    class Layer:
        shared: typing.ClassVar = []
        calls = 0

        @wrap
        def __call__(self, x):
            self.last, self.slots = jnp.sin(x), Slotted()
            self.slots.hide(x * 2)
            self.shared.append(x * 3)
            type(self).calls += 1
            Layer.latest = x * 4
            return self.cached + 1

        @functools.cached_property
        def cached(self):
            return self.last * 2

        @wrap
        @classmethod
        def of_class(cls, x):
            return x * cls.calls

        @wrap
        @staticmethod
        def static(x):
            return -x

    a = Layer()
    return a(x), a.last, a.slots.find(), a.shared, a.latest, a.cached, a.of_class(x), a.static(x)


@case
def base_classes_and_proxies(wrap, x):
    class Base:
        log: typing.ClassVar = []

        def note(self, x):
            self.log.append(x * 2)
            record(x * 3)

    class Child(Base):
        pass

    child, parent = Child(), Holder()
    child.parent = weakref.proxy(parent)
    wrap(lambda child: (child.note(x), setattr(child.parent, "value", x * 4)))(child)
    return Base.log, LOSSES.pop(), parent.value


@case
def a_reused_numpy_buffer(wrap, x):
    buffer = np.ones(3, np.float32)

    @wrap
    def f(x, buffer):
        local = np.zeros(3, np.float32)
        for i in range(3):
            local[i] = buffer[i] = i + 2
            x = jax.block_until_ready(jnp.sin(x + local + buffer))
        return x

    y = jax.block_until_ready(f(x, buffer))
    buffer += 1
    return y, buffer


@case
def closures(wrap, x):
    outer, total, calls = [], 0.0, 0

    def helper(y):
        outer.append(y * 2)

    @wrap
    def f(y):
        nonlocal total, calls, unbound
        total, calls, unbound = total + y * x, calls + 1, y + 1
        helper(y)

    unbound: typing.Any
    f(x)
    f(x * 2)
    return outer, total, calls, unbound


def record(value):
    LOSSES.append(value)


@case
def globals_and_modules(wrap, x):
    module = types.ModuleType("settings")
    module.log = []

    @wrap
    def f(x):
        global LAST
        LAST = x * 2
        record(x * 3)
        globals()["MADE"] = x * 4
        module.value = x * 5
        module.log.append(x * 6)

    f(x)
    return LAST, LOSSES.pop(), LOSSES, globals().pop("MADE"), module.value, module.log


@case
def context_variables_and_memos(wrap, x):
    variable = contextvars.ContextVar("variable")
    bounded = functools.lru_cache(maxsize=2)(lambda n: jnp.arange(n) * 2.0)
    unbounded = functools.cache(lambda n: jnp.arange(n) * 3.0)

    @wrap
    def f(x):
        variable.set(x * bounded(3) * unbounded(3))

    f(x)
    return variable.get(), bounded(3), unbounded(3)


@case
def no_stale_trace(wrap, x):
    class Model:
        k = 2

        def f(self, x):
            return x * self.k

    model = Model()
    g = wrap(model.f)
    results = []
    for k in (2, 5, 5.0, 0.0, -0.0, x, np.ones(3), 2 * np.ones(3)):
        model.k = k
        results.append((g(x), jnp.signbit(g(x))))
    return results


@case
def cycles(wrap, x):
    @wrap
    def f(items):
        items.append(items[0] * 2)
        loop = [items[0] * 3]
        loop.append((loop, items[0] * 4))
        return loop

    items = [x]
    items.append(items)
    return f(items), items


@case
def deep_values(wrap, x):
    @wrap
    def f(x):
        chain = x * 2
        for _ in range(2 * sys.getrecursionlimit()):
            chain = (chain,)
        return chain

    chain = f(x)
    while isinstance(chain, tuple):
        (chain,) = chain
    return chain


@case
def host_and_jax_random_draws(wrap, x):
    rng, keys = np.random.default_rng(0), iter(list(jax.random.split(jax.random.key(0))))
    f = wrap(lambda x: (x * rng.normal() * jax.random.normal(next(keys)), jax.random.key(1)))
    return f(x), f(x), rng.normal()


@case
def equinox_modules(wrap, x):
    model = eqx.nn.MLP(3, 3, 3, 1, key=jax.random.key(0))
    model = jax.tree.map(lambda w: w * x[0] if eqx.is_array(w) else w, model)
    scaled = wrap(lambda m: eqx.tree_at(lambda m: m.layers[0].bias, m, m.layers[0].bias * 2))(model)
    return wrap(model)(x), wrap(lambda m, x: m(x))(model, x), scaled(x)


def arrays_in(value, seen):
    if isinstance(value, jax.Array):
        return [value] if jnp.issubdtype(value.dtype, jnp.floating) else []
    if id(value) in seen:
        return []
    seen[id(value)] = value
    if isinstance(value, collections.abc.Mapping | types.SimpleNamespace):
        value = list(
            getattr(value, "values", None)() if hasattr(value, "values") else vars(value).values()
        )
    elif dataclasses.is_dataclass(value):
        value = [value.value]
    held = value if isinstance(value, list | tuple | collections.deque) else ()
    return [array for item in held for array in arrays_in(item, seen)]


@pytest.mark.parametrize("run", CASES)
def test_same_as_without(run):
    def gradient(wrap):
        def loss(x):
            return sum(i * jnp.sin(y).sum() for i, y in enumerate(arrays_in(run(wrap, x), {}), 1))

        return jax.value_and_grad(loss)(X)

    assert_same(run(checkpoint, X), run(identity, X))
    if run is not host_precision:  # The sine of 1e18 is noise.
        assert_same(gradient(checkpoint), gradient(identity))


def test_a_failed_call_restores_the_callers_objects():
    cache, items, box, count = {"a": 1, "b": 2}, [1, 2], Slotted(), 0

    @checkpoint
    def f(x, cache):
        nonlocal count
        count += x
        cache["a"] = cache.pop("a") * x
        items[:] = [x * 2]
        box.value = x * 3
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        f(X, cache)
    assert_same((cache, items, count, hasattr(box, "value")), ({"a": 1, "b": 2}, [1, 2], 0, False))


def test_an_array_that_cannot_be_put_back_is_refused():
    log = []

    def f(x):
        log.append(x * 2)
        return {"rows": iter((x * 2, x * 3))}

    with pytest.raises(TypeError, match=r"result\['rows'\] is a tuple_iterator.*Use a list"):
        checkpoint(f)(X)
    assert log == []


def test_a_numpy_array_changed_after_use_is_refused_under_jit():
    def f(x, buffer):
        y = x * buffer
        buffer += 1
        return y

    buffer = np.ones(3, np.float32)
    with pytest.raises(ValueError, match=r"args\[1\] is a NumPy array.*copy"):
        jax.jit(lambda x: checkpoint(f)(x, buffer))(X)
    assert buffer.tolist() == [1, 1, 1]


def test_jaxs_lazy_iterator_over_keys_is_refused():
    keys = iter(jax.random.split(jax.random.key(0)))
    with pytest.raises(TypeError, match=r"iter\(list\(keys\)\)"):
        checkpoint(lambda: next(keys))()


def test_a_generator_function_works_and_warns():
    def rows(x):
        yield x * 2

    with pytest.warns(UserWarning, match="saves no memory"):
        assert_same(list(checkpoint(rows)(X)), [X * 2])


def test_a_stored_checkpoint_of_a_module_stays_trainable():
    linear = eqx.nn.Linear(3, 1, key=jax.random.key(0))
    gradient = jax.grad(lambda model: model(X).sum())
    assert_same(gradient(checkpoint(linear)).weight, gradient(linear).weight)


def test_the_signature_is_kept():
    def f(x, /, y=1, *, z):
        """Docs."""

    for fun in (f, functools.partial(f, 1), jax.jit(f), Pair(1).scaled):
        assert inspect.signature(checkpoint(fun)) == inspect.signature(fun)
    assert (checkpoint(f).__name__, checkpoint(f).__doc__) == ("f", "Docs.")


def test_the_keywords_of_jax_checkpoint():
    options = {"static_argnums": (1,), "static_argnames": "n", "prevent_cse": (True, False)}
    assert_same(checkpoint(lambda x, n: x[:n], **options)(X, 2), X[:2])


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((None,), {}, "not callable"),
        (("dots",), {}, "by keyword"),
        ((eqx.nn.Linear,), {}, "is a class"),
        ((abs,), {"dynamic": "yes"}, "not a bool"),
        ((abs,), {"prevent_cse": None}, "not a bool"),
    ],
)
def test_bad_arguments(args, kwargs, message):
    with pytest.raises(TypeError, match=message):
        checkpoint(*args, **kwargs)
