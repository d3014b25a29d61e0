"""The memory and time of the gradients of `scan` and `while_loop`, beside stock JAX and Equinox.

Run `python -m bench.loops`.
"""

import argparse
import bisect
import functools

import equinox.internal as eqxi
import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

import jaxckpt
from bench.timing import best_times
from jaxckpt._base.memory import working_memory
from jaxckpt._base.sizes import format_size


def compile_step(scan, args):
    """The gradient step of a tanh RNN."""

    def loss(weights, state, inputs):
        state, _ = scan(lambda h, x: (jnp.tanh(h @ weights + x), None), state, inputs)
        return jnp.mean(state**2)

    return jax.jit(jax.value_and_grad(loss)).lower(*args).compile()


def equinox_at(memory, args):
    """Equinox's step with the fewest checkpoints that take at least `memory`."""

    @functools.cache
    def step(count):
        return compile_step(
            functools.partial(eqxi.scan, kind="checkpointed", checkpoints=count), args
        )

    counts = range(1, memory // args[1].nbytes + 1)
    count = counts[bisect.bisect_left(counts, memory, key=lambda n: working_memory(step(n)))]
    return count, step(count)


def scans(args):
    """Each scan beside Equinox's at the same memory."""
    steps = {
        "lax.scan": compile_step(lax.scan, args),
        "checkpoint per step": compile_step(
            lambda f, *rest: lax.scan(jax.checkpoint(f, prevent_cse=False), *rest), args
        ),
    }
    pairs = []
    for checkpoints in (None, "min"):
        ours = f"jaxckpt.scan, checkpoints={checkpoints!r}"
        steps[ours] = compile_step(functools.partial(jaxckpt.scan, checkpoints=checkpoints), args)
        count, step = equinox_at(working_memory(steps[ours]), args)
        pairs.append((ours, f"Equinox, checkpoints={count}"))
        steps[pairs[-1][1]] = step

    expected = steps["lax.scan"](*args)[1]
    for name, step in steps.items():
        error = jnp.linalg.norm(step(*args)[1] - expected) / jnp.linalg.norm(expected)
        assert error < 1e-3, f"{name} gives another gradient: {error}"
    times = best_times({name: functools.partial(step, *args) for name, step in steps.items()})
    memory = {name: working_memory(step) for name, step in steps.items()}

    for name in steps:
        print(f"{name:<36}{format_size(memory[name]):>10}{times[name] * 1e3:>8.0f} ms")
    for ours, peer in pairs:
        print(
            f"{ours}: {memory['checkpoint per step'] / memory[ours]:.0f}x less memory than a "
            f"checkpoint per step, in {times[ours] / times[peer]:.2f}x Equinox's time"
        )


def compile_while_step(loop, args):
    """The gradient step of the same RNN, for a number of steps that is an argument."""

    def loss(weights, state, inputs, steps):
        def body(carry):
            index, state = carry
            return index + 1, jnp.tanh(state @ weights + inputs[index])

        return jnp.mean(loop(lambda carry: carry[0] < steps, body, (0, state))[1] ** 2)

    return jax.jit(jax.value_and_grad(loss)).lower(*args, 0).compile()


def while_loops(args):
    """Time against the steps taken, for small and large bounds."""
    length = len(args[2])
    loops = {
        f"max_steps={bound}": functools.partial(jaxckpt.while_loop, max_steps=bound)
        for bound in (length, 10**6, 2**31, 10**12)
    }
    peer = "Equinox, checkpoints=32"
    loops[peer] = functools.partial(eqxi.while_loop, kind="checkpointed", checkpoints=32)
    steps = {name: compile_while_step(loop, args) for name, loop in loops.items()}
    counts = [max(length // 10**i, 1) for i in (3, 2, 1, 0)]
    times = []
    for count in counts:
        calls = {name: functools.partial(step, *args, count) for name, step in steps.items()}
        expected = calls[peer]()[1]
        for name, call in calls.items():
            error = jnp.linalg.norm(call()[1] - expected) / jnp.linalg.norm(expected)
            assert error < 1e-3, f"{name} gives another gradient: {error}"
        times.append(best_times(calls))
    print(f"{'while_loop, ms for the steps taken':<46}" + "".join(f"{n:>9}" for n in counts))
    for name, step in steps.items():
        cells = "".join(f"{each[name] * 1e3:>9.2f}" for each in times)
        print(f"{name:<36}{format_size(working_memory(step)):>10}{cells}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=10_000)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--only", choices=("scan", "while_loop"))
    options = parser.parse_args()
    rng, shape = np.random.default_rng(0), (options.batch, options.width)
    # Orthogonal weights and small inputs keep the gradient from dying out over the loop.
    weights = np.linalg.qr(rng.normal(size=(options.width, options.width)))[0]
    inputs = rng.normal(0, 1e-3, (options.length, *shape))
    args = [jnp.asarray(x, jnp.float32) for x in (weights, np.zeros(shape), inputs)]

    print(f"jax {jax.__version__}, {options.length} steps, carry {shape}")
    if options.only != "while_loop":
        scans(args)
    if options.only != "scan":
        while_loops(args)


if __name__ == "__main__":
    main()
