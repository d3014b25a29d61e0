"""A benchmark model's compiled steps, kept on disk so that timing them needs no compile."""

import dataclasses
import functools
import hashlib
import os
import pickle
import re
from pathlib import Path

import jax
from jax.experimental import serialize_executable

import jaxckpt
from bench import baselines, zoo
from bench.planner_cases import BATCH_AXIS, CASES, LANGUAGE_MODELS, MORE_CASES
from jaxckpt._base.costs import flops
from jaxckpt._base.files import replacing
from jaxckpt._base.memory import working_memory
from jaxckpt._planner.devices.options import trial_options
from jaxckpt._planner.devices.pricing import Workload, workload_of
from jaxckpt._planner.devices.target import target_of
from jaxckpt._planner.store.hashes import source_hash

MODELS = CASES | MORE_CASES
CACHE = Path(__file__).resolve().parent.parent / "build" / "bench"
CHUNKS = 8


@dataclasses.dataclass(frozen=True)
class Step:
    """A step's figures, and its serialized executable, if it is to be run.

    Attributes:
        actions: What a plan does, in words.
        forecast: A plan's `seconds` over the model's time for this executable, which is about 1.
            It lets that prediction follow the machine's speed when the step is timed.
    """

    memory: int
    flops: int
    executable: tuple | None
    actions: tuple[str, ...] = ()
    forecast: float = 1.0

    @functools.cached_property
    def run(self):
        devices = jax.devices()[:1]
        return serialize_executable.deserialize_and_load(
            *self.executable, execution_devices=devices
        )

    @property
    def workload(self) -> Workload:
        return workload_of(self.run)

    def predicted(self):
        return self.forecast * self.workload.timing(_speeds()).seconds


def _speeds():
    return target_of((), None, arguments=0).calibrated_speeds()


class Steps:
    """The steps of one of `MODELS`, with at most so many `layers`, if given."""

    def __init__(self, name, folder=CACHE, layers=None):
        builder, sizes = MODELS[name]
        if layers:
            sizes = sizes | {key: min(sizes[key], layers) for key in {"layers", "depth"} & {*sizes}}
        self.model = getattr(zoo, builder)(**sizes)
        self.batch = sizes["batch"] if builder in BATCH_AXIS else 1
        self.chunks = (1, CHUNKS) if builder in LANGUAGE_MODELS else (1,)
        self.scans = "scanned" in sizes or builder in ("lstm", "neural_ode", "state_space")
        self._axis, self._folder, self._known = BATCH_AXIS.get(builder, 0), Path(folder), {}
        program = jax.make_jaxpr(self.model.wrapped(jax.checkpoint))(*self.model.shapes)
        self._key = (
            re.sub(r"0x[0-9a-f]+", "", str(program)),
            Path(baselines.__file__).read_bytes(),
            jax.__version__,
            os.environ.get("XLA_FLAGS"),
        )

    def by_hand(self, recipe, *, runs=True):
        """A recipe's step. Unless it `runs`, only its figures are sure to be there."""
        step = recipe.step(self.model, self._axis)
        if not runs and not self._path(recipe).exists():
            return self._cached((recipe, "figures"), lambda: self._compile(step, runs=False))
        return self._cached(recipe, lambda: self._compile(step))

    def memory(self, recipe, *, runs=True):
        return self.by_hand(recipe, runs=runs).memory

    def equinox(self):
        """The step with Equinox's checkpointed scan, at its default setting."""
        import equinox.internal

        scan = functools.partial(equinox.internal.scan, kind="checkpointed")
        step = jax.value_and_grad(baselines.with_scan(self.model.loss, scan))
        return self._cached(("Equinox", equinox.__version__), lambda: self._compile(step))

    def planned(self, budget, *, runs=True):
        """The step of a plan. Its memory is that of the program as a user compiles it."""

        def make():
            loss = self.model.loss
            plan = jaxckpt.plan(loss, *self.model.shapes, budget=budget)
            step = self._compile(jax.value_and_grad(plan.apply(loss)), runs=runs)
            if step.memory > plan.budget:
                raise AssertionError(f"A plan for {plan.budget} bytes takes {step.memory}.")
            forecast = plan.seconds / step.predicted() if runs else 1.0
            return dataclasses.replace(step, actions=plan.actions, forecast=forecast)

        return self._cached((budget, runs, source_hash()), make)

    def _compile(self, step, *, runs=True):
        leaves, tree = jax.tree.flatten(self.model.shapes)
        traced = jax.jit(lambda *xs: jax.tree.leaves(step(*tree.unflatten(xs)))).trace(*leaves)
        options = {} if runs else trial_options(jax.default_backend())
        compiled = traced.lower().compile(options)
        executable = serialize_executable.serialize(compiled) if runs else None
        return Step(working_memory(compiled), flops(traced.jaxpr.jaxpr), executable)

    def _path(self, key):
        return self._folder / hashlib.sha256(repr((self._key, key)).encode()).hexdigest()[:32]

    def _cached(self, key, make):
        if key not in self._known:
            path = self._path(key)
            if not path.exists():
                step = make()
                self._folder.mkdir(parents=True, exist_ok=True)
                with replacing(path) as scratch:
                    scratch.write_bytes(pickle.dumps(step))
            self._known[key] = pickle.loads(path.read_bytes())
        return self._known[key]
