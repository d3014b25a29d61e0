import functools
import itertools

import jax
import numpy as np
import pytest
from flax import linen as nn
from hypothesis import given
from hypothesis import strategies as st
from jax import numpy as jnp

import jaxckpt
from jaxckpt._base.costs import flops
from jaxckpt._base.memory import working_memory
from jaxckpt._sequential import choose_cuts


def plain(functions, x):
    return functools.reduce(lambda x, f: f(x), functions, x)


def mlp(run, weights, x):
    return run([lambda x, w=w: jnp.sin(x @ w) for w in weights], x).sum()


def traced(run, widths, batch=4096):
    weights = [jax.ShapeDtypeStruct(shape, np.float32) for shape in itertools.pairwise(widths)]
    x = jax.ShapeDtypeStruct((batch, widths[0]), np.float32)
    return jax.jit(jax.value_and_grad(functools.partial(mlp, run), (0, 1))).trace(weights, x)


def memory(run, widths):
    return working_memory(traced(run, widths).lower().compile())


def sequential(**options):
    return functools.partial(jaxckpt.checkpoint_sequential, **options)


@functools.cache
def gradients(run):
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=shape) for shape in itertools.pairwise([3, 3, 8, 3, 3, 3])]
    x = rng.normal(size=(6, 3))
    return jax.jit(jax.value_and_grad(functools.partial(mlp, run), (0, 1)))(weights, x)


@pytest.mark.parametrize("segments", [None, 1, 3, 100])
def test_gradients_are_those_of_the_plain_chain(segments):
    found, expected = gradients(sequential(segments=segments)), gradients(plain)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)


@pytest.mark.parametrize("segments", [None, 5])
def test_python_values_pass_through_and_changes_happen_once(segments):
    def loss(run, x):
        extra = []
        functions = [
            lambda x: {"z": jnp.sin(x), "a": "cos", "skip": x * 3},
            lambda d: extra.append(d["z"] ** 2) or d,
            lambda d: d,
            lambda d: (getattr(jnp, d["a"])(d["z"]), d["skip"], list(d)),
            lambda t: (t[0] * t[1], t[2]),
        ]
        y, keys = run(iter(functions), x)
        assert keys == ["z", "a", "skip"]
        assert len(extra) == 1
        return y + extra[0]

    found = jax.value_and_grad(loss, 1)(sequential(segments=segments), 0.7)
    np.testing.assert_allclose(found, jax.value_and_grad(loss, 1)(plain, 0.7), rtol=1e-6)


def test_a_function_without_a_derivative_runs_once():
    calls = []

    def on_host(x):
        return jax.pure_callback(lambda x: calls.append(1) or x + 1, jax.typeof(x), x)

    def loss(w, x):
        return jaxckpt.checkpoint_sequential([on_host, lambda x: x * w, jnp.sin, jnp.sin], x)

    found = jax.jit(jax.grad(loss))(0.0, jnp.float32(2))
    assert (found, calls) == (3, [1])


def test_linen_layers_keep_their_parameters_and_dropout():
    class Net(nn.Module):
        run: object

        @nn.compact
        def __call__(self, x):
            drop = nn.Dropout(0.3, deterministic=False)
            dense = functools.partial(nn.Dense, 3, kernel_init=nn.initializers.uniform(1))
            return self.run([dense(), drop, nn.tanh, dense(), drop, nn.tanh], x).sum()

    @functools.partial(jax.jit, static_argnums=0)
    def results(run):
        key, x = jax.random.key(0, impl="unsafe_rbg"), jnp.ones((2, 3))
        variables = Net(run).init(key, x)
        return variables, jax.grad(Net(run).apply)(variables, x, rngs=key)

    check = functools.partial(np.testing.assert_allclose, atol=1e-6)
    jax.tree.map(check, results(sequential()), results(plain))


def test_memory_of_a_uniform_chain_is_about_its_root():
    assert 4 * memory(sequential(), [32] * 50) <= memory(plain, [32] * 50)


@pytest.mark.slow
def test_cuts_by_cost_beat_every_even_split():
    widths = [8, *[128, 128, 8] * 3, *[8] * 14]
    by_cost = memory(sequential(), widths)
    assert all(by_cost < memory(sequential(segments=n), widths) for n in (2, 4, 5, 6, 23))


def test_the_last_segment_and_what_the_policy_keeps_are_not_recomputed():
    def matmuls(run):
        return flops(traced(run, [4] * 9, batch=4).jaxpr.jaxpr) / (2 * 4**3)

    assert matmuls(sequential(segments=4)) == matmuls(plain) + 6
    assert matmuls(sequential(segments=4, policy="dots")) == matmuls(plain)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 30)), min_size=1, max_size=7))
def test_cuts_are_as_good_as_brute_force(costs):
    inputs, stored = map(list, zip(*costs, strict=True))

    def peak_and_recomputed(starts):
        spans = itertools.pairwise([*starts, len(costs)])
        peaks = (
            sum(inputs[i] for i in starts if i < a) + sum(inputs[a:b]) + sum(stored[a:b])
            for a, b in spans
        )
        return max(peaks), starts[-1]

    later = range(1, len(costs))
    every = ([0, *c] for n in range(len(costs)) for c in itertools.combinations(later, n))
    assert peak_and_recomputed(choose_cuts(inputs, stored)) == min(map(peak_and_recomputed, every))


@pytest.mark.parametrize("segments", [None, 2])
def test_no_functions(segments):
    x = {"a": jnp.ones(2)}
    assert jaxckpt.checkpoint_sequential([], x, segments=segments) is x


@pytest.mark.parametrize(
    ("functions", "segments", "error", "message"),
    [
        (jnp.sin, None, TypeError, "Pass a list of functions"),
        ([jnp.sin, None], None, TypeError, r"functions\[1\] is None"),
        ([jnp.sin], 0, ValueError, "segments=0 must be at least 1"),
        ([jnp.sin], 1.5, TypeError, "segments=1.5 must be"),
    ],
)
def test_bad_arguments(functions, segments, error, message):
    with pytest.raises(error, match=message):
        jaxckpt.checkpoint_sequential(functions, 1.0, segments=segments)


def test_a_failed_call_leaves_no_tracer():
    log = []
    with pytest.raises(ZeroDivisionError):
        jaxckpt.checkpoint_sequential([lambda x: log.append(jnp.sin(x)), lambda _: 1 / 0], 1.0)
    assert log == []
