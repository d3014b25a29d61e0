"""Wherever `jax.jit` works, `jaxckpt.jit` does, and its calls run the program that was checked."""

import contextlib
import copy
import dataclasses
import functools
import gc
import operator
import pickle
import warnings
import weakref

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp
from jax.experimental.layout import Format, Layout

import jaxckpt
from jaxckpt._planner.devices import running, target
from jaxckpt._step.api.running import Runner
from tests.step.steps import assert_same, kinds, total

W = np.random.default_rng(0).standard_normal((4, 64), np.float32) / 4
X = np.random.default_rng(1).standard_normal((256, 4), np.float32)
STACK = np.random.default_rng(2).standard_normal((4, 4, 4), np.float32) / 4


def update(w, x):
    return w - 0.01 * jax.grad(lambda w: jnp.mean((jnp.tanh(x @ w) @ w.T) ** 2))(w)


def layers(w, x):
    loss = lambda w: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0].mean()  # noqa: E731
    return w - jaxckpt.grad(loss)(w)


@contextlib.contextmanager
def compiles():
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def long_ways(monkeypatch):
    """The calls that did not take the shortcut."""
    seen, call = [], Runner.__call__
    monkeypatch.setattr(Runner, "__call__", lambda *args: (seen.append(1), call(*args))[1])
    return seen


@pytest.mark.parametrize(
    ("function", "w", "options"),
    [
        pytest.param(update, W, {"memory": "50%"}, id="sliced", marks=pytest.mark.slow),
        pytest.param(update, W, {"device": jax.devices()[0]}, id="committed"),
        pytest.param(layers, STACK, {"offload": True}, id="streamed"),
    ],
)
def test_calls_and_lower_compile_nothing_that_planning_did(function, w, options, long_ways):
    step, x = jaxckpt.jit(function, donate_argnums=0, **options), jnp.asarray(X)
    plan, state = step.plan(w, x), jnp.asarray(w)
    (_, x), _ = step.place(jnp.copy(state), x)
    with compiles() as seen:
        for _ in range(5):
            state = step(state, x)
        assert total(step.lower(w, x).compile()) == plan.memory
    assert not seen
    assert len(long_ways) <= 3
    assert_same(state, functools.reduce(jax.jit(function), [X] * 5, w))
    assert step.eval_shape(state, x).shape == w.shape


def test_the_shortcut_is_never_taken_for_other_arguments(long_ways):
    def function(x, y, *, power=1):
        return (x * y) ** power

    half, one = jnp.ones(2, jnp.float16), jnp.float32(3)
    ours, stock = (jit(function, static_argnames="power") for jit in (jaxckpt.jit, jax.jit))
    calls = [
        ((half, one), {}),
        ((half, jnp.asarray(3.0)), {}),  # Only its weak type differs.
        ((jax.device_put(half, jax.devices()[0]), one), {}),
        ((half[:1], one), {}),
        ((half,), {"y": one, "power": 2}),
    ]
    for args, kwargs in [call for call in calls for _ in range(3)]:
        found, expected = ours(*args, **kwargs), stock(*args, **kwargs)
        assert (jax.typeof(found), found.committed) == (jax.typeof(expected), expected.committed)
    # Two shapes in turn both take it.
    ours(half, one), long_ways.clear()
    for x in (half, half[:1]) * 2:
        ours(x, one)
    assert not long_ways


@pytest.mark.parametrize("other", [{"b": W}, {"a": (W, W)}, {"a": None}, [W]])
def test_the_shortcut_is_never_taken_for_another_structure(other):
    step = jaxckpt.jit(lambda tree: tree)
    for _ in range(3):
        step({"a": W})
    assert jax.tree.structure(step(other)) == jax.tree.structure(other)


def test_a_callback_and_a_result_may_trace():
    @jax.tree_util.register_pytree_node_class
    class Doubling:
        def __init__(self, x):
            self.x, self.twice = x, jax.vmap(lambda x: 2 * x)(x)

        def tree_flatten(self):
            return (self.x,), None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    def with_callback(x):
        return jax.pure_callback(lambda x: jax.vmap(jnp.negative)(x), x, x)

    steps, x = (jaxckpt.jit(Doubling), jaxckpt.jit(with_callback)), jnp.ones(2)
    for _ in range(4):
        assert_same((steps[0](x).twice, steps[1](x)), (2 * x, -x))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Checked:
    w: jax.Array

    def __post_init__(self):
        assert isinstance(self.w, jax.Array | np.ndarray), self.w


@pytest.mark.parametrize("options", [{}, {"offload": True, "donate_argnums": 0}])
def test_a_pytree_is_only_ever_built_from_arrays(options):
    step, state = jaxckpt.jit(lambda p, x: Checked(layers(p.w, x)), **options), Checked(STACK)
    assert "What lives where" in str(step.plan(state, X))
    for _ in range(3):
        state = step(state, X)
    assert_same(state.w, functools.reduce(jax.jit(layers), [X] * 3, STACK))


def test_a_step_inside_a_step_gets_arrays():
    inner = jaxckpt.jit(lambda x, scale: x * scale.astype(x.dtype), memory="1GiB")
    assert_same(jaxckpt.jit(lambda x: inner(x, 2.0))(W), 2 * W)


TRANSFORMS = {
    "jit": lambda f: jax.jit(f)(W, X),
    "scan": lambda f: lax.scan(lambda w, x: (f(w, x), None), W, np.stack([X, X]))[0],
    "vmap": lambda f: jax.vmap(f, (0, None))(np.stack([W, -W]), X),
    "grad": lambda f: jax.grad(lambda w: f(w, X).sum())(W),
    "jvp": lambda f: jax.jvp(lambda x: f(W, x), (X,), (X,)),
    "closure": lambda f: jax.jit(lambda w: f(w, X) + f(W, X))(W),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_another_transformation(name):
    expected = TRANSFORMS[name](jax.jit(update))
    with warnings.catch_warnings(action="error"):
        assert_same(TRANSFORMS[name](jaxckpt.jit(update, memory="1GiB")), expected)
        assert_same(TRANSFORMS[name](jaxckpt.jit(update)), expected)


@pytest.mark.slow
def test_the_memory_is_kept_under_jit_and_vmap():
    many = np.stack([W, -W, 2 * W])
    limit = total(jax.jit(update).lower(W, X).compile()) // 2
    step = jaxckpt.jit(update, memory=limit)
    for wrap, w in (lambda f: f, W), (lambda f: jax.vmap(f, (0, None)), many):
        compiled = jax.jit(wrap(step)).lower(w, X).compile()
        assert total(compiled) <= limit
        assert_same(compiled(w, X), jax.jit(wrap(update))(w, X))


def _scaled(jit):
    return jax.jit(lambda w: jit(lambda x: jnp.sin(x) * w)(2.0))(W)


def _scanned(w):
    return lax.scan(lambda x, _: (jnp.sin(x), None), w, length=1000)[0].sum()


UNPLANNED = {
    "collectives": lambda jit: jax.vmap(jit(lambda x: lax.psum(x, "i")), axis_name="i")(W),
    "closes over traced": _scaled,
    "differentiated": lambda jit: jax.grad(jit(_scanned))(W),
}


@pytest.mark.parametrize("cause", UNPLANNED)
def test_a_step_that_can_t_be_planned_where_it_stands_must_fit_as_it_is(cause):
    run, tight = UNPLANNED[cause], 100 * W.nbytes if cause == "differentiated" else W[0].nbytes
    assert_same(run(functools.partial(jaxckpt.jit, memory="1GiB")), run(jax.jit))
    for memory in tight, "min":
        with pytest.raises(ValueError, match=f"^memory=.* can't be kept.*{cause}.*outermost"):
            run(functools.partial(jaxckpt.jit, memory=memory))


def test_stages_and_export_take_the_step_s_own_arguments():
    def function(p, flag, *, by):
        return {"y": p["w"] * by if flag else p["w"]}

    ours, stock = (jit(function, static_argnums=1) for jit in (jaxckpt.jit, jax.jit))
    traced, expected = (f.trace({"w": W}, True, by=2.0) for f in (ours, stock))
    assert isinstance(traced, jax.stages.Traced)
    assert (traced.in_tree, traced.out_tree) == (expected.in_tree, expected.out_tree)
    assert_same(traced.lower().compile()({"w": W}, by=2.0), {"y": 2 * W})
    exported = jax.export.export(ours)({"w": W}, True, by=np.float32(2))
    assert_same(exported.call({"w": W}, by=np.float32(3)), {"y": 3 * W})

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), X.dtype)
    assert_same(jax.export.export(jaxckpt.jit(jnp.sin))(rows).call(X), np.sin(X))
    with pytest.raises(ValueError, match="symbolic shapes"):
        jax.export.export(jaxckpt.jit(jnp.sin, memory="1GiB"))(rows)


def test_a_step_is_lowered_for_a_mesh_that_is_not_here():
    mesh = jax.sharding.AbstractMesh((64,), ("d",))
    x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=jax.NamedSharding(mesh, jax.P("d")))
    assert jax.export.export(jaxckpt.jit(jnp.sin))(x).nr_devices == 64


def test_layouts_backends_and_iterators_as_options():
    columns = Format(Layout((1, 0)), jnp.ones(1).sharding)
    step = jaxckpt.jit(lambda x: 2 * x, out_shardings=columns)
    assert step(W).format.layout.major_to_minor == (1, 0)
    step = jaxckpt.jit(lambda x, n: x[:n], static_argnames=iter(["n"]), backend="cpu")
    assert step(W, 2).committed


def test_a_step_can_be_copied_and_forgets_on_request():
    step = pickle.loads(pickle.dumps(jaxckpt.jit(operator.neg, memory="1GiB")))
    assert_same(copy.deepcopy(step)(W), -W)
    traces = []
    step = jaxckpt.jit(lambda x: traces.append(1) or x)
    step(W), step(W), step(W), step.clear_cache(), step(W)
    assert len(traces) == 2


def test_a_step_keeps_no_argument_alive():
    step, x = jaxckpt.jit(lambda x: x + 1), jnp.ones(3)
    step(x), step(x), step(x)
    ref = weakref.ref(x)
    del x
    gc.collect()
    assert ref() is None


def test_a_token_is_passed_through():
    step = jaxckpt.jit(lambda x, token: (x + 1, token))
    assert step(1.0, lax.create_token())[0] == 2


def test_debug_nans_and_disable_jit():
    step = jaxckpt.jit(lambda x: jnp.log(x))
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        step(-1.0)
    step(1.0), step(1.0)
    with jax.disable_jit():
        assert jaxckpt.jit(lambda x: 1 if x else 0)(True) == 1


def test_another_step_fetches_the_state_that_one_left_on_the_host():
    w = jaxckpt.jit(layers, offload=True)(STACK, X)
    assert kinds(w) == {"pinned_host"}
    assert_same(jaxckpt.jit(jnp.negative)(w), -jax.jit(layers)(STACK, X))


def test_a_deleted_argument_costs_no_donated_weights():
    w, x = jnp.asarray(STACK), jnp.asarray(X)
    x.delete()
    with pytest.raises(RuntimeError, match="x has been deleted"):
        jaxckpt.jit(layers, donate_argnums=0, offload=True)(w, x)
    assert not w.is_deleted()


@pytest.mark.parametrize("is_a_card", [False, True])
def test_a_first_call_that_runs_out_of_memory_keeps_the_state(is_a_card, monkeypatch):
    def exhausted(_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 1GiB")

    step, w = jaxckpt.jit(layers, donate_argnums=0, offload=True), jnp.asarray(STACK)
    step.plan(w, X)
    with monkeypatch.context() as patch:
        patch.setattr(running.Executable, "_prove_room", exhausted)
        quirks = step._planned(step._tracing.split((w, X), {})).boundary.target.quirks
        quirks = dataclasses.replace(quirks, separate_host_memory=is_a_card)
        patch.setattr(target.Target, "quirks", quirks)
        with pytest.raises(jaxckpt.OutOfMemoryError, match="name a smaller memory") as caught:
            step(w, X)
    # On a card, what goes to the host must leave before the step runs.
    assert w.is_deleted() == is_a_card
    if is_a_card:
        (w, _), _ = caught.value.arguments
        assert kinds(w) == {"pinned_host"}
    assert_same(step(w, X), jax.jit(layers)(STACK, X))
