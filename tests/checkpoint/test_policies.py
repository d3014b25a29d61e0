"""What each policy keeps, seen in the residuals of the backward pass."""

import dataclasses
import functools
import pickle
import types
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxckpt
from jaxckpt import checkpoint
from jaxckpt._base.costs import flops
from jaxckpt._base.private.equations import uses_remat3
from jaxckpt.policies import dots, dots_no_batch, everything, names, nothing, offload, smaller_than
from tests.checkpoint.compare import assert_same, identity

STOCK = jax.checkpoint_policies
SIZES = {"wide": 64, "narrow": 5, "batched": 7, "repeated": 15}
ARGS = jax.tree.map(
    lambda shape: jnp.linspace(-1, 1, shape[0] * shape[1]).reshape(shape),
    [(2, 3), (3, 64), (64, 5), (5, 7)],
    is_leaf=lambda x: isinstance(x, tuple),
)


def block(x, a, b, c):
    """Each value that a policy can select has a last dimension of its own."""
    wide = jaxckpt.name(x @ a, "mlp")
    narrow = jaxckpt.name(jnp.sin(wide) @ b, "attn_q")
    batched = jnp.einsum("bi,bij->bj", jnp.sin(narrow), jnp.stack([c, c]))
    repeated = jaxckpt.name(jnp.repeat(narrow, 3, axis=1), "attn_k")
    return jnp.sin(batched).sum() + jnp.sin(repeated).sum()


def label(value):
    return getattr(value, "__name__", str(value))


def kept(fun, space="Device"):
    jaxpr = jax.make_jaxpr(lambda *args: jax.vjp(fun, *args)[1])(*ARGS)
    shapes = [a.shape for a in jaxpr.out_avals if a.memory_space.name == space]
    return {name for name, size in SIZES.items() if (2, size) in shapes}


@pytest.mark.parametrize("inner", [block, jax.jit(block)], ids=["plain", "jitted"])
@pytest.mark.parametrize(
    ("policy", "on_device", "on_host"),
    [
        (None, "", ""),
        (nothing, "", ""),
        (everything, "wide narrow batched repeated", ""),
        (dots, "wide narrow batched", ""),
        (dots_no_batch, "wide narrow", ""),
        ("dots_no_batch", "wide narrow", ""),
        ("dots_saveable", "wide narrow batched", ""),
        (STOCK.save_only_these_names("mlp"), "wide", ""),
        (names("attn_*"), "narrow repeated", ""),
        (names("mlp", "attn_k"), "wide repeated", ""),
        (smaller_than("100 B"), "narrow batched", ""),
        (dots_no_batch | names("attn_k"), "wide narrow repeated", ""),
        (STOCK.dots_saveable & names("attn_*"), "narrow", ""),
        (dots & ~names("mlp"), "narrow batched", ""),
        (dots & ~smaller_than(100), "wide", ""),
        (~everything, "", ""),
        (offload(names("mlp")), "", "wide"),
        (offload(names("mlp")) | dots, "narrow batched", "wide"),
        (offload(dots) & smaller_than(100), "", "narrow batched"),
    ],
    ids=label,
)
def test_what_is_kept(inner, policy, on_device, on_host):
    fun = checkpoint(inner, policy=policy)
    assert (kept(fun), kept(fun, "Host")) == (set(on_device.split()), set(on_host.split()))


@functools.cache
def gradients(wrap):
    def loss(x, *weights):
        def step(x, _):
            return jnp.sin(x) * lax.cond(x[0, 0] < 0, block, lambda *_: 1.0, x, *weights) / 9, None

        return lax.scan(step, x, length=2)[0].sum() + block(x, *weights)

    return jax.jit(jax.grad(wrap(loss), (0, 1)))(*ARGS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy", [dots, names("attn_*"), ~names("mlp"), offload(dots) | smaller_than(50)], ids=label
)
def test_gradients_do_not_depend_on_the_policy(policy):
    assert_same(gradients(checkpoint(policy=policy)), gradients(identity))


def test_offloading_works_eagerly():
    assert_same(
        jax.grad(checkpoint(block, policy=offload(dots)))(*ARGS), jax.jit(jax.grad(block))(*ARGS)
    )


def stored_by_a_stack(layer):
    """The memory spaces of the stacked activations that a scan of checkpointed layers keeps."""
    step = checkpoint(lambda x, w: (layer(x, w), None), policy=offload(names("x")))
    backward = jax.make_jaxpr(lambda *args: jax.vjp(lambda *a: lax.scan(step, *a)[0], *args)[1])
    stored = backward(jnp.ones((2, 3)), jnp.ones((5, 3, 3))).out_avals
    return [aval.memory_space.name for aval in stored if aval.shape == (5, 2, 3)]


def mix(x, w):
    return x + jnp.tanh(x @ w)


def calling_the_host(x, w):
    x = jaxckpt.name(x, "x")
    return mix(x, jax.pure_callback(lambda w: w, w, lax.stop_gradient(w)) * w)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w: mix(jaxckpt.name(x, "x"), w),
        lambda x, w: jaxckpt.name(mix(jaxckpt.name(x, "x"), w), "x"),
        lambda x, w: mix(jaxckpt.name(x, "x"), w) * jnp.sin(x),
        lambda x, w: jax.jit(lambda x, w: mix(jaxckpt.name(x, "x"), w))(x, w),
        calling_the_host,
    ],
    ids=["input", "both ends", "read unnamed", "jitted", "across a callback"],
)
def test_a_named_input_moves_to_the_host(layer):
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert stored_by_a_stack(layer) == ["Host"]


def test_an_input_named_in_a_call_moves_for_the_readers_outside_it():
    named = jax.jit(lambda x: jaxckpt.name(x, "x") + 1)
    assert set(stored_by_a_stack(lambda x, w: named(x) * jnp.sin(x) @ w)) == {"Host"}


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_a_named_result_that_stays_on_the_device_warns(inner):
    with pytest.warns(UserWarning, match="can't offload 'x'.*start each with"):
        assert stored_by_a_stack(inner(lambda x, w: jaxckpt.name(mix(x, w), "x"))) == ["Device"]


def test_a_name_in_a_forward_rule_moves_to_the_host_or_warns():
    @jax.custom_vjp
    def exp(x):
        return jaxckpt.name(jnp.exp(x), "y")

    exp.defvjp(lambda x: (jaxckpt.name(jnp.exp(x), "y"),) * 2, lambda y, g: (g * y,))
    fun = checkpoint(lambda x, a, *_: exp(x @ a).sum(), policy=offload(names("y")))
    if uses_remat3():
        with pytest.warns(UserWarning, match="can't keep or offload 'y'"):
            assert (kept(fun), kept(fun, "Host")) == (set(), set())
    else:
        assert (kept(fun), kept(fun, "Host")) == (set(), {"wide"})


def test_a_dynamic_checkpoint_warns_that_it_offloads_nothing():
    with pytest.warns(UserWarning, match="dynamic=True.*offloads nothing"):
        checkpoint(block, policy=offload(dots), dynamic=True)(*ARGS)


def test_everything_but_a_name_recomputes_that_value_only():
    def extra(policy):
        step = jax.value_and_grad(checkpoint(block, policy=policy), (0, 1, 2, 3))
        return flops(jax.make_jaxpr(step)(*ARGS).jaxpr)

    assert extra(~names("mlp")) - extra(everything) == 2 * 2 * 3 * 64


def test_jax_checkpoint_takes_these_policies():
    assert kept(jax.checkpoint(block, policy=dots & smaller_than(100))) == {"narrow", "batched"}


def test_policies_are_frozen_printable_values():
    def build():
        return dots & ~names("a*", "b") | offload(smaller_than("1MiB"))

    assert repr(build()) == "((dots & ~names('a*', 'b')) | offload(smaller_than('1MiB')))"
    assert build() == build() == pickle.loads(pickle.dumps(build())) != dots
    assert len({build(), build(), smaller_than(1024), smaller_than("1KiB")}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        build().left = dots


@pytest.mark.parametrize(
    "policy",
    [names("mpl"), dots | offload(~names("mlp", "mpl")), STOCK.save_only_these_names("mpl")],
    ids=label,
)
def test_a_name_that_matches_nothing_warns(policy):
    with pytest.warns(UserWarning, match="'mpl'.*matches nothing.*'mlp'") as caught:
        checkpoint(block, policy=policy)(*ARGS)
    assert [warning.filename for warning in caught] == [__file__]


def test_names_inside_other_transforms_are_found():
    with warnings.catch_warnings(action="error", category=UserWarning):
        jax.eval_shape(checkpoint(jax.jit(checkpoint(block)), policy=names("mlp")), *ARGS)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: STOCK.save_anything_except_these_names("a"), ValueError, r"~jaxckpt.policies"),
        (lambda: STOCK.save_only_these_names, TypeError, "Call it"),
        (lambda: STOCK.offload_dot_with_no_batch_dims, TypeError, "Call it"),
        (lambda: names, TypeError, "Call it"),
        (lambda: dots | smaller_than, TypeError, "Call it"),
        (lambda: "dot", ValueError, "not the name of a policy"),
        (lambda: [dots], TypeError, "not a policy"),
        (lambda: dots(), TypeError, "without calling it"),
        (lambda: names(), TypeError, "one or more strings"),
        (lambda: names(["a"]), TypeError, "one or more strings"),
        (lambda: smaller_than("big"), ValueError, "can't be read"),
    ],
)
def test_bad_policies(make, error, message):
    with pytest.raises(error, match=message):
        checkpoint(block, policy=make())


def test_name_tags_any_value_and_leaves_it_as_it_was():
    @dataclasses.dataclass
    class Box:
        value: object

    def fun(x, a):
        settings = ["relu"]
        tree = types.MappingProxyType({"z": Box(x @ a), 0: settings, "n": 3})
        product = tree["z"].value
        tagged = jaxckpt.name(tree, "box")
        assert list(tagged) == ["z", 0, "n"] and tagged[0] is settings and tagged["n"] == 3
        assert tree["z"].value is product
        return jnp.sin(tagged["z"].value)

    assert kept(checkpoint(lambda x, a, *_: fun(x, a), policy=names("box"))) == {"wide"}
    with pytest.raises(TypeError, match="must be a string"):
        jaxckpt.name("box", ARGS[0])
