"""A checkpointed Linen model is the plain one: names, values, draws, collections and gradients."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn

import jaxckpt
from jaxckpt._base.memory import working_memory
from jaxckpt.linen import checkpoint
from jaxckpt.linen._checkpoint import _PARENTS
from tests.checkpoint.compare import assert_same, identity

# Rows on one line would cancel in the norm, and leave gradients of rounding noise.
X = jnp.sin(jnp.arange(12.0) ** 2).reshape(3, 4)
RNGS = {"dropout": jax.random.key(1, impl="unsafe_rbg")}
# The default initializer is slow to compile.
Dense = functools.partial(nn.Dense, kernel_init=nn.initializers.uniform(1))


class Block(nn.Module):
    shared: nn.Module | None = None

    @nn.compact
    def __call__(self, x, *, train, cache=None, activation="tanh"):
        # The norm would cancel a bias, whose gradient would then be rounding noise.
        # So would that of the fast variance, which subtracts two near squares.
        x = Dense(4, use_bias=False)(x)
        x = nn.BatchNorm(use_running_average=not train, use_fast_variance=False)(x)
        x = nn.Dropout(0.5, deterministic=not train)(getattr(jnp, activation)(x))
        steps = self.variable("cache", "steps", jnp.zeros, ())
        steps.value += 1
        self.sow("losses", "size", (x**2).mean())
        if cache is not None:
            cache["last"] = x
        return x if self.shared is None else self.shared(x)


class TwoWays(nn.Module):
    def setup(self):
        self.dense = Dense(4)
        self.drop = nn.Dropout(0.5, deterministic=False)

    def encode(self, x):
        return self.drop(jnp.tanh(self.dense(x)))

    def decode(self, x):
        return jnp.sin(self.encode(x))


def compact(body):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            # The draw after the body shows that the counters moved as they should.
            return nn.Dropout(0.3, deterministic=False)(body(self, x))

    return Model()


def classes(wrap):
    return compact(
        lambda _, x: wrap(Block)()(Block()(wrap(Block)()(x, train=True), train=True), train=False)
    )


def one_instance_called_twice(wrap):
    def body(_, x):
        block, cache = wrap(Block()), {}
        return (
            block(block(x, train=True, cache=cache), train=True, activation="sin") + cache["last"]
        )

    return compact(body)


def tied_weights(wrap):
    def body(_, x):
        shared = Dense(4)
        return shared(wrap(Block)(shared)(wrap(Block)(shared)(x, train=True), train=True))

    return compact(body)


def function_of_a_module(wrap):
    return compact(lambda self, x: wrap(lambda m, x: Block()(x, train=True))(self, x))


def closure_over_a_module(wrap):
    def body(_, x):
        block = Block()
        return wrap(lambda x: block(x, train=True))(x)

    return compact(body)


def function_that_makes_modules(wrap):
    return compact(lambda _, x: wrap(lambda x: Block()(x, train=True))(x))


def child_that_writes_to_its_parent(wrap):
    class Child(nn.Module):
        def __call__(self, x):
            self.parent.sow("losses", "child", (x**3).mean())
            return jnp.sin(x)

    return compact(lambda _, x: wrap(Child)()(Dense(4)(x)))


def named_methods(wrap):
    def body(_, x):
        module = wrap(TwoWays, methods=("encode", "decode"))()
        return module.decode(module.encode(x))

    return compact(body)


def bound_method(wrap):
    return compact(lambda _, x: wrap(TwoWays().encode)(x))


def decorated_methods(wrap):
    class Inner(nn.Module):
        @nn.compact
        @wrap
        def __call__(self, x, train):
            return Block()(x, train=train)

    class Model(nn.Module):
        @wrap
        @nn.compact
        def __call__(self, x):
            return self.more(Inner()(x, True))

        @wrap
        def more(self, x):
            return x * self.param("scale", nn.initializers.normal(), (4,))

    return Model()


def in_setup(wrap):
    class Model(nn.Module):
        def setup(self):
            self.blocks = [wrap(Block)(), wrap(Block())]
            self.dense = Dense(4)
            self.again = wrap(self.dense)

        def __call__(self, x):
            for block in self.blocks:
                x = block(x, train=True)
            return self.again(self.dense(x))

    return Model()


def scanned(wrap):
    class Step(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return Block()(x, train=True), None

    axes = dict.fromkeys(("params", "batch_stats", "cache", "losses"), 0)
    scan = nn.scan(wrap(Step), axes, split_rngs={"params": True, "dropout": True}, length=2)
    return compact(lambda _, x: scan()(x, None)[0])


def run(model):
    variables = model.init({"params": jax.random.key(0, impl="unsafe_rbg"), **RNGS}, X)

    def loss(params):
        y, state = model.apply({**variables, "params": params}, X, rngs=RNGS, mutable=True)
        return (y**2).sum() + sum(x.sum() for x in jax.tree.leaves(state.get("losses"))), state

    return variables, jax.value_and_grad(loss, has_aux=True)(variables["params"])


@pytest.mark.parametrize(
    "build",
    [
        *(classes, one_instance_called_twice, tied_weights, function_of_a_module),
        *(function_that_makes_modules, child_that_writes_to_its_parent),
        *(closure_over_a_module, named_methods, bound_method, decorated_methods, in_setup, scanned),
    ],
)
def test_same_as_without(build):
    assert_same(run(build(checkpoint)), run(build(identity)))


def test_same_under_jit():
    assert_same(*(jax.jit(lambda w=w: run(bound_method(w)))() for w in (checkpoint, identity)))


@pytest.mark.parametrize("build", [decorated_methods, function_that_makes_modules])
def test_the_plain_checkpoint_updates_collections_too(build):
    assert_same(run(build(jaxckpt.checkpoint)), run(build(identity)))


def test_interceptors_get_real_arrays():
    def outputs(wrap):
        seen = []

        def record(method, args, kwargs, context):
            seen.append(method(*args, **kwargs))
            return seen[-1]

        with nn.intercept_methods(record):
            return wrap(TwoWays, methods="decode")().apply(
                variables, X, rngs=RNGS, method="decode"
            ), seen

    variables = {"params": {"dense": {"kernel": jnp.eye(4), "bias": jnp.ones(4)}}}
    assert_same(outputs(checkpoint), outputs(identity))


def test_an_immutable_collection_stays_immutable():
    model = checkpoint(Block)()
    variables = jax.eval_shape(lambda: model.init(jax.random.key(0), X, train=False))
    variables = jax.tree.map(jnp.zeros_like, variables)
    with pytest.raises(Exception, match="immutable"):
        model.apply(variables, X, train=False)


def test_flax_still_has_the_private_links_that_a_checkpoint_does_not_follow():
    """Without them all is still right, but tracing is quadratic in the depth."""
    bound = Block().bind({})
    for cls, names in _PARENTS.items():
        assert set(names) <= set(vars(bound if cls is nn.Module else bound.scope))


def test_memory_falls():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x + nn.Dense(64)(nn.gelu(nn.Dense(256)(x)))

    def memory(layer):
        model, x = nn.Sequential([layer() for _ in range(8)]), jnp.zeros((1024, 64))
        params = jax.eval_shape(model.init, jax.random.key(0), x)
        step = jax.jit(jax.value_and_grad(lambda p, x: (model.apply(p, x) ** 2).mean()))
        return working_memory(step.lower(params, x).compile())

    assert memory(Layer) > 3 * memory(checkpoint(Layer))


@pytest.mark.parametrize(
    ("target", "message"), [(TwoWays, "no method '__call__'"), (3, "not a Linen"), (dict, "not a")]
)
def test_bad_targets(target, message):
    with pytest.raises(TypeError, match=message):
        checkpoint(target)
