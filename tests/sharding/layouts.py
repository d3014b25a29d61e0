"""A small residual network, and the usual ways to spread it over devices."""

import functools
import math
import re

import jax
import numpy as np
from jax import P, lax
from jax import numpy as jnp
from jax.sharding import AxisType, NamedSharding

LAYERS, BATCH, LENGTH, WIDTH, HIDDEN = 3, 32, 64, 16, 256
# The mesh's shape, and the specs of the two stacks of weights.
LAYOUTS = {
    "data": ((8, 1), (P(), P())),
    "fsdp": ((8, 1), (P(None, "data"), P(None, "data"))),
    "tensor": ((4, 2), (P(None, None, "model"), P(None, "model"))),
}


def loss(weights, x, *, scanned=False, wrap=lambda block: block, out=None):
    @wrap
    def block(x, up, down):
        return x + jnp.dot(jnp.tanh(x @ up), down, out_sharding=out)

    if scanned:
        x, _ = lax.scan(lambda x, layer: (block(x, *layer), None), x, weights)
    else:
        for layer in zip(*weights, strict=True):
            x = block(x, *layer)
    return jnp.mean(x**2)


def pinned(function, layout):
    """Without this, plain JAX too gives every device whole gradients of weights sharded by FSDP."""
    if layout != "fsdp":
        return function
    shape, specs = LAYOUTS[layout]
    shardings = tuple(NamedSharding(mesh_of(shape).abstract_mesh, spec) for spec in specs)
    return lambda weights, x: function(lax.with_sharding_constraint(weights, shardings), x)


def arguments():
    rng = np.random.default_rng(0)
    shapes = (LAYERS, WIDTH, HIDDEN), (LAYERS, HIDDEN, WIDTH), (BATCH, LENGTH, WIDTH)
    up, down, x = (0.1 * rng.standard_normal(shape, np.float32) for shape in shapes)
    return (up, down), x


@functools.cache
def on_one_device():
    return jax.device_get(jax.jit(jax.value_and_grad(loss))(*arguments()))


def mesh_of(shape, kind=AxisType.Auto):
    return jax.make_mesh(shape, ("data", "model"), axis_types=(kind, kind))


def put(tree, specs, mesh):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def sharded(layout, kind=AxisType.Auto):
    """The mesh of a layout, and the arguments on it."""
    shape, specs = LAYOUTS[layout]
    mesh = mesh_of(shape, kind)
    return mesh, put(arguments(), (specs, P("data")), mesh)


def moved_shapes(compiled):
    """The shapes that a program gathers or exchanges between devices. Sums are not among them."""
    lines = re.findall(
        r"= (.*?) (?:all-gather|all-to-all|collective-permute)\(", compiled.as_text()
    )
    sizes = (size for line in lines for size in re.findall(r"\[([\d,]+)\]", line))
    return {tuple(map(int, size.split(","))) for size in sizes}


def assert_moves_only_weights(compiled):
    """Whole weights, or slices of their hidden units."""
    units = [HIDDEN >> halvings for halvings in range(7)]
    weights = {shape for n in units for shape in ((WIDTH, n), (n, WIDTH))}
    for shape in moved_shapes(compiled):
        assert shape[-2:] in weights and math.prod(shape[:-2]) <= LAYERS, shape


def assert_sharded_alike(actual, expected):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.sharding.is_equivalent_to(e.sharding, e.ndim), f"{a.sharding} for {e.sharding}"
