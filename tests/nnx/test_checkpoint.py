"""A checkpointed NNX model is the plain one: paths, values, draws, state and gradients."""

import functools
import pickle

import jax
import jax.numpy as jnp
import pytest
from flax import errors, nnx

import jaxckpt
from jaxckpt._base.memory import working_memory
from jaxckpt.nnx import checkpoint
from tests.checkpoint.compare import assert_same, identity

pytestmark = pytest.mark.filterwarnings("ignore:Using .Module.sow")

# A batch norm over a few alike rows would magnify rounding errors.
X = jnp.sin(jnp.arange(64.0) ** 2).reshape(16, 4)
# The default initializer is slow to compile.
Linear = functools.partial(nnx.Linear, kernel_init=nnx.initializers.uniform(1))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = Linear(4, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.steps = nnx.Cache(jnp.zeros(()))

    def __call__(self, x, *, cache=None, activation="tanh"):
        x = self.drop(getattr(jnp, activation)(self.norm(self.linear(x))))
        self.steps[...] += 1
        self.sow(nnx.Intermediate, "size", (x**2).mean())
        if cache is not None:
            cache["last"] = x
        return x

    def twice(self, x):
        return self(self(x))


class Model(nnx.Module):
    def __init__(self, body, a, b):
        self.body, self.a, self.b = body, a, b

    def __call__(self, x):
        return self.body(self, x)


def chain(model, x):
    cache = {}
    return model.b(model.a(x, cache=cache), activation="sin") + cache["last"]


def classes(wrap, rngs):
    return Model(chain, wrap(Block)(rngs), wrap(Block)(rngs))


def instances(wrap, rngs):
    return Model(chain, wrap(Block(rngs)), wrap(Block(rngs)))


def tied_weights(wrap, rngs):
    model = classes(wrap, rngs)
    model.b.linear.kernel = model.a.linear.kernel
    return model


def an_instance_and_its_checkpoint(wrap, rngs):
    linear = Linear(4, 4, rngs=rngs)
    return Model(lambda model, x: model.b(jnp.tanh(model.a(x))), linear, wrap(linear))


def with_body(body, rngs):
    return Model(body, Block(rngs), Block(rngs))


def function(wrap, rngs):
    return with_body(wrap(chain), rngs)


def closure(wrap, rngs):
    return with_body(lambda model, x: wrap(lambda: chain(model, x))(), rngs)


def modules_in_a_dict(wrap, rngs):
    inner = wrap(lambda d, x: d["z"](d["a"](x)))
    return with_body(lambda model, x: inner({"z": model.a, "a": model.a}, x), rngs)


def bound_method(wrap, rngs):
    return with_body(lambda model, x: wrap(model.a.twice)(x), rngs)


def instance_at_the_call(wrap, rngs):
    return with_body(lambda model, x: model.a(wrap(model.a)(x)), rngs)


def stored_bound_method(wrap, rngs):
    block = Block(rngs)
    if wrap is identity:
        return Model(lambda model, x: model.a.twice(x), block, None)
    return Model(lambda model, x: model.b(x), block, wrap(block.twice))


def decorated_method(wrap, rngs):
    class Decorated(Block):
        @wrap
        def __call__(self, x, **options):
            return super().__call__(x, **options)

    return Model(chain, Decorated(rngs), Decorated(rngs))


def flat(state):
    return {path: value.get_value() for path, value in nnx.to_flat_state(state)}


def run(build, wrap, transform=identity):
    model = build(wrap, nnx.Rngs(0))
    initial = flat(nnx.state(model))
    loss, grads = transform(nnx.value_and_grad(lambda model: (model(X) ** 2).sum()))(model)
    return initial, loss, flat(grads), flat(nnx.state(model)), model(X), flat(nnx.state(model))


@pytest.mark.parametrize(
    "build",
    [
        *(classes, instances, tied_weights, an_instance_and_its_checkpoint, function, closure),
        *(modules_in_a_dict, bound_method, instance_at_the_call, stored_bound_method),
        decorated_method,
    ],
)
def test_same_as_without(build):
    assert_same(run(build, checkpoint), run(build, identity))


def test_same_under_jit():
    assert_same(run(instances, checkpoint, nnx.jit), run(instances, identity))


@pytest.mark.parametrize("build", [function, closure, bound_method, instance_at_the_call])
def test_the_plain_checkpoint_updates_state_too(build):
    actual, expected = run(build, jaxckpt.checkpoint), run(build, identity)
    assert_same(
        [actual[1], *(list(actual[i].values()) for i in (2, 3))],
        [expected[1], *(list(expected[i].values()) for i in (2, 3))],
    )


def test_an_instance_shares_its_state_and_mode_with_its_checkpoint():
    block = Block(nnx.Rngs(0))
    wrapped = checkpoint(block)
    block.eval()
    assert_same(wrapped(X), block(X))
    assert block.steps[...] == 2 and type(block) is Block and isinstance(wrapped, Block)


def test_a_checkpointed_module_can_be_pickled():
    linear = checkpoint(nnx.Linear)(4, 4, rngs=nnx.Rngs(0))
    loaded = pickle.loads(pickle.dumps(linear))
    assert type(loaded) is type(linear)
    assert_same(loaded(X), linear(X))


def test_a_change_that_jax_grad_would_lose_is_still_refused():
    block = checkpoint(Block)(nnx.Rngs(0))
    with pytest.raises(errors.TraceContextError):
        jax.grad(lambda x: block(x).sum())(X)
    assert_same(block(X), Block(nnx.Rngs(0))(X))


def test_memory_falls():
    class Layer(nnx.Module):
        def __init__(self, rngs):
            self.up, self.down = nnx.Linear(64, 256, rngs=rngs), nnx.Linear(256, 64, rngs=rngs)

        def __call__(self, x):
            return x + self.down(nnx.gelu(self.up(x)))

    def memory(wrap):
        model = nnx.eval_shape(
            lambda: nnx.Sequential(*(wrap(Layer(nnx.Rngs(0))) for _ in range(8)))
        )
        graph, params = nnx.split(model)
        step = jax.jit(jax.value_and_grad(lambda p, x: (nnx.merge(graph, p)(x) ** 2).mean()))
        return working_memory(step.lower(params, jnp.zeros((1024, 64))).compile())

    assert memory(identity) > 3 * memory(checkpoint)
