"""What an expert writes by hand to save memory, and a search for the best mix of it.

A recipe is applied to a `zoo.Workload` from outside, so the planner's loss is never touched.
"""

import dataclasses
import functools
import math
from unittest import mock

import jax
from jax import lax
from jax import numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from bench import zoo

POLICIES = {
    "dots_saveable": jax.checkpoint_policies.dots_saveable,
    "dots_with_no_batch_dims": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "nothing_saveable": None,
}
PER_BLOCK = "nothing_saveable"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Techniques, each of which is off by default.

    Attributes:
        policy: `jax.checkpoint` on each block, with this key of `POLICIES`.
        chunks: The output layer and the loss take the sequence in so many chunks.
        parts: Gradients are accumulated over so many micro-batches.
        nested: Each scan is a scan of checkpointed scans, of about the square root of its length.
    """

    policy: str | None = None
    chunks: int = 1
    parts: int = 1
    nested: bool = False

    def __str__(self):
        words = [
            self.policy and ("checkpoints" if self.policy == PER_BLOCK else self.policy),
            self.nested and "nested scans",
            self.chunks > 1 and f"{self.chunks} chunks",
            self.parts > 1 and f"{self.parts} micro-batches",
        ]
        return ", ".join(filter(None, words)) or "plain"

    def step(self, model, batch_axis=0):
        """A function of the model's arguments that gives its loss and gradient."""
        loss = model.loss
        if self.policy:
            loss = model.wrapped(functools.partial(jax.checkpoint, policy=POLICIES[self.policy]))
        if self.nested:
            loss = with_scan(loss, nested_scan)
        if self.chunks > 1:
            loss = chunked(loss, self.chunks)
        step = jax.value_and_grad(loss)
        return accumulated(step, self.parts, batch_axis) if self.parts > 1 else step


def accumulated(step, parts, axis):
    """The mean of `step` over micro-batches. The arguments that are bare arrays are the data.

    Each micro-batch takes every `parts`th example, and so an equal share from every device.
    """

    def split(x):
        shape = (*x.shape[:axis], -1, parts, *x.shape[axis + 1 :])
        return jnp.moveaxis(x.reshape(shape), axis + 1, 0)

    def whole(params, *others):
        data = {i: split(x) for i, x in enumerate(others) if isinstance(x, jax.Array)}

        def add(total, part):
            found = step(params, *(part.get(i, x) for i, x in enumerate(others)))
            return jax.tree.map(lambda a, b: a + b / parts, total, found), None

        return lax.scan(add, (jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)), data)[0]

    return whole


def with_scan(loss, scan):
    """The loss with another function in the place of `zoo.scan`."""

    def patched(*args):
        with mock.patch.object(zoo, "scan", scan):
            return loss(*args)

    return patched


def nested_scan(body, carry, xs):
    length = len(jax.tree.leaves(xs)[0])
    outer = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    xs = jax.tree.map(lambda x: x.reshape(outer, -1, *x.shape[1:]), xs)
    carry, ys = lax.scan(jax.checkpoint(functools.partial(lax.scan, body)), carry, xs)
    return carry, jax.tree.map(lambda y: y.reshape(length, *y.shape[2:]), ys)


def _up_to_the_head(loss, args):
    """The loss's other terms, the labels, and the output layer's inputs, weights and bias."""

    def without_cross_entropy(*args):
        with mock.patch.object(zoo, "cross_entropy", return_value=0.0) as spy:
            rest = loss(*args)
        logits, labels = spy.call_args.args
        return rest, labels, logits

    traced = jax.make_jaxpr(without_cross_entropy)(*args)
    *kept, value = traced.jaxpr.outvars
    makers, biases = {var: eqn for eqn in traced.jaxpr.eqns for var in eqn.outvars}, []
    while makers[value].primitive.name in ("add", "convert_element_type"):
        value, *bias = makers[value].invars
        biases += bias
    head = makers[value]
    assert head.primitive.name == "dot_general", "The logits must come from a linear layer."
    cut = traced.jaxpr.replace(outvars=[*kept, *head.invars, *biases], debug_info=_unnamed(traced))
    return head, jaxpr_as_fun(ClosedJaxpr(cut, traced.consts))(*jax.tree.leaves(args))


def _unnamed(traced):
    return traced.jaxpr.debug_info._replace(result_paths=None)


def chunked(loss, chunks):
    """A language model's loss. Its logits are made a chunk at a time, and again for gradients."""

    def split(x):
        return jnp.moveaxis(x.reshape(len(x), chunks, -1, *x.shape[2:]), 1, 0)

    def in_chunks(*args):
        head, (rest, labels, hidden, weights, *biases) = _up_to_the_head(loss, args)

        @jax.checkpoint
        def term(pair):
            logits = sum(biases, head.primitive.bind(pair[0], weights, **head.params))
            return zoo.cross_entropy(logits.astype(jnp.float32), pair[1])

        return rest + lax.map(term, (split(hidden), split(labels))).mean()

    return in_chunks


def fewest_parts(recipe, memory, budget, batch):
    """The recipe with the fewest micro-batches that keep `budget`, or None.

    Args:
        recipe: The other techniques.
        memory: Gives a recipe's working memory.
        budget: The bytes allowed.
        batch: How many examples can be taken apart.
    """
    least = 1
    for parts in (n for n in range(1, batch + 1) if batch % n == 0):
        if parts >= least:
            candidate = dataclasses.replace(recipe, parts=parts)
            if (needed := memory(candidate)) <= budget:
                return candidate
            # Memory falls about in proportion at best. The quarter allows for XLA's layouts.
            least = min(0.75 * parts * needed / budget, batch)
    return None


def mixes(memory, budget, *, batch, chunks=(1,), scans=False):
    """The mixes that could be the fastest in `budget`.

    For each policy, count of chunks and kind of scan, that is the one with the fewest
    micro-batches. Nested scans only add work, so they are tried where they could save some.
    """
    found = []
    for policy in (None, *POLICIES):
        for count in chunks:
            flat = fewest_parts(Recipe(policy, count), memory, budget, batch)
            found.append(flat)
            if scans and (flat is None or flat.parts > 1):
                nested = Recipe(policy, count, nested=True)
                found.append(fewest_parts(nested, memory, budget, batch))
    return [recipe for recipe in found if recipe]
