"""Control flow that a checkpoint runs again, and scans that read each other's stacks."""

import jax
from jax import lax
from jax import numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from tests.planner.fuzz.pieces.loops import branch_in_a_scan, over_time

POLICIES = jax.checkpoint_policies


@jax.custom_vjp
def squashed(x):
    """Its backward rule is not linear, so it must see the whole cotangent at once."""
    return x


squashed.defvjp(lambda x: (x, None), lambda _, g: (g / (1 + jnp.abs(g)),))


def checkpoints_around_nested_scans(x, other, w, key):
    @jax.checkpoint
    def layer(x, a):
        return over_time(x, other, {"a": a}, key) * jnp.cos(other) + x, None

    return jax.checkpoint(lambda x: lax.scan(layer, x, w["stack"])[0])(x) / 2


def blocks_of_rows_in_checkpointed_layers(x, other, w, key):
    """JAX hoists the blocks' offsets and masks out of the first run, as a scan of their own."""
    mask = other > 0

    @jax.checkpoint
    def layer(x, a):
        def block(out, i):
            rows, kept = (lax.dynamic_slice_in_dim(each, i, 1, 1) for each in (x, mask))
            return lax.dynamic_update_slice_in_dim(out, jnp.tanh(rows @ a) * kept, i, 1), None

        return x + jnp.sin(lax.scan(block, jnp.zeros_like(x), jnp.arange(x.shape[1]))[0]), None

    return lax.scan(layer, x, w["stack"])[0]


def carries_that_start_equal(x, other, w, key):
    def step(state, a):
        h, c, count = state
        c = c / 2 + jnp.tanh((x + h) @ a)
        return (jnp.sin(c) * other, c, count + h.mean()), None

    def run():
        h, c, count = lax.scan(step, (jnp.zeros_like(x), jnp.zeros_like(x), 0.0), w["stack"])[0]
        return jnp.tanh(h) + c + lax.stop_gradient(count)

    return jax.checkpoint(run)()


def a_policy_around_a_scan(x, other, w, key):
    def run(x):
        return lax.scan(lambda x, a: (x + jnp.tanh(x @ a) @ w["a"], None), x, w["stack"])[0]

    return jax.checkpoint(run, policy=POLICIES.dots_saveable)(x) / 2


def a_policy_that_offloads(x, other, w, key):
    def layer(x, a):
        return x + jnp.sin(checkpoint_name(x @ a, "far")), None

    policy = POLICIES.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["far"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    return lax.scan(jax.checkpoint(layer, policy=policy), x, w["stack"])[0]


def a_checkpoint_around_branches(x, other, w, key):
    def run(x):
        x = lax.cond(other.sum() > 0, lambda: jnp.tanh(x @ w["a"]), lambda: jnp.cos(x))
        return jnp.sin(branch_in_a_scan(x, other, w, key))

    return jax.checkpoint(run)(x)


def a_checkpoint_around_a_solver(x, other, w, key):
    def run(x):
        fixed, a = lax.stop_gradient((x, w["a"]))

        def step(state):
            return (state[0] + 1, fixed + jnp.tanh(state[1] @ a) / 4)

        z = lax.while_loop(lambda state: state[0] < 3, step, (0, fixed))[1]
        return lax.scan(lambda x, a: (jnp.tanh(x @ a) + z, None), x, w["stack"])[0]

    return jax.checkpoint(run)(x)


def maps_over_the_same_rows(x, other, w, key):
    rows = x.swapaxes(0, 1)
    first = jax.checkpoint(lambda: lax.map(lambda row: jnp.tanh(row @ w["a"]), rows))()
    second = lax.map(jax.checkpoint(lambda row: jnp.sin(row @ w["stack"][0])), rows)
    return (first * second).swapaxes(0, 1)


def two_way_scans_with_a_rule(x, other, w, key):
    def there(h, row):
        h = squashed(jnp.tanh(h @ w["a"] + row))
        return h, jnp.tanh(h @ w["up"])

    def back(h, wide):
        h = squashed(jnp.tanh(h @ w["stack"][0] + wide @ w["up"].T))
        return h, h

    wide = lax.scan(there, other[:, 0], x.swapaxes(0, 1))[1]
    return lax.scan(back, x[:, 0], wide, reverse=True)[1].swapaxes(0, 1)


def forces_through_a_scan(x, other, w, key):
    def energy(x):
        def layer(x, a):
            return (x + jnp.tanh(x @ w["up"]) @ w["up"].T @ a / 2, None)

        return jnp.sum(jnp.sin(lax.scan(layer, x, w["stack"])[0]))

    return jax.grad(energy)(x) / 2


LAYERS = [
    checkpoints_around_nested_scans,
    blocks_of_rows_in_checkpointed_layers,
    carries_that_start_equal,
    a_policy_around_a_scan,
    a_policy_that_offloads,
    a_checkpoint_around_branches,
    a_checkpoint_around_a_solver,
    maps_over_the_same_rows,
    two_way_scans_with_a_rule,
    forces_through_a_scan,
]
