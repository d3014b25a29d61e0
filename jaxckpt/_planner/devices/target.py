"""Finding where a program's inputs are, and compiling it for there."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
from jax.core import ShapedArray, Tracer
from jax.sharding import AbstractMesh, NamedSharding

from jaxckpt._base.private import messages
from jaxckpt._base.private.traces import compile_only
from jaxckpt._planner.devices import placement as where
from jaxckpt._planner.devices import running, runtime
from jaxckpt._planner.devices.cards import CHIPS, chip_name
from jaxckpt._planner.devices.hardware import Hardware
from jaxckpt._planner.devices.options import trial_options
from jaxckpt._planner.devices.topologies import chip_of, unattached
from jaxckpt._planner.devices.trials import Compiled, trial

# Of what a card has free, "auto" leaves this share for the holes between arrays, and for the
# workspaces of tuned kernels.
_HOLES = 1 / 64


@dataclasses.dataclass(frozen=True, eq=False)
class Target(Hardware):
    """Where a program runs: some devices, with the place of each input on them.

    Attributes:
        types: The type and sharding of each input.
        constants: The inputs that are compiled into the program, by position.
        absent: The bytes per device of the inputs that are not on the devices yet.
        manual: The mesh of the `shard_map` whose body the program is in, if any.
        runs: Whether the step that is chosen will be called as it is, and not inside another.
    """

    types: tuple[Any, ...]
    constants: dict[int, Any]
    absent: int
    manual: AbstractMesh | None
    runs: bool = False

    @property
    def devices(self) -> int:
        """How many devices share each of the program's arrays."""
        own = [self.manual.shape[axis] for axis in self.manual.manual_axes] if self.manual else []
        return len(self.hardware) // math.prod(own)

    def placement(self) -> where.InputShardings:
        return () if self.manual else where.placement_of(self.types)

    def placed_like(self, placement: where.InputShardings) -> "Target":
        """This target with another's shardings, if tracers hide its own."""
        if not placement or self.manual or any(any(spec) for *_, spec in self.placement()):
            return self
        hardware = where.attached(math.prod(dict(placement[0][1]).values()), self.hardware[0])
        types = where.placed(self.types, placement, hardware)
        return dataclasses.replace(self, types=types, hardware=tuple(hardware))

    def describe(self) -> str:
        """All that bears on the compiler's figure, besides the program."""
        constants = sorted(str(self.types[i].shape) for i in self.constants)
        manual = self.manual and (self.manual.shape_tuple, self.types)
        return f"{self.name} {manual or self.placement()} {constants}"

    def free_memory(self, reserved: int, parameters: int = 0) -> int:
        """The bytes that each device has for working memory.

        Args:
            reserved: The bytes of the step's results, on all devices together.
            parameters: This many of the first inputs have a gradient among the results.
        """
        if self.manual is None:
            for like in self.types[:parameters]:
                reserved -= like.size * like.dtype.itemsize - where.bytes_per_device(like)
        free = max(self.unused_memory() - reserved - self.absent, 0)
        if not self.chip and self.platform == "gpu":
            free -= int(_HOLES * free)
        # Rounding down by up to 3% makes the next run ask for the same plan, which is cached.
        noise = max(free.bit_length() - 6, 0)
        return free >> noise << noise

    def compile(self, step: Callable[..., Any], *, donate: Collection[int] = ()) -> Compiled:
        """Compiles a function of the inputs, and measures it.

        Args:
            step: The function.
            donate: The positions of the inputs whose buffers it may reuse.
        """

        def with_constants(*arguments: Any) -> Any:
            supply = iter(arguments)
            count = len(self.types)
            return step(
                *(self.constants[i] if i in self.constants else next(supply) for i in range(count))
            )

        function, mesh = with_constants, jax.sharding.get_abstract_mesh()
        passed = [i for i in range(len(self.types)) if i not in self.constants]
        arguments = [self.types[i] for i in passed]
        donated = [place for place, i in enumerate(passed) if i in donate]
        if self.manual:
            function, arguments, mesh = where.across(function, arguments)

        def build() -> Compiled:
            with jax.sharding.use_abstract_mesh(mesh):
                traced, lowered = self._lower(function, arguments, donated)
            options = self.compiler_options
            return self.measure(lowered, traced.jaxpr.jaxpr, arguments, options=options)

        return build() if mesh.empty else where.at_top_level(build)

    def compile_to_run(self, jitted: Any) -> Compiled:
        """As `compile`. If the step `runs` on one device, its first call reuses the result."""
        alone = not (self.chip or self.constants or self.manual) and len(self.hardware) == 1
        # A candidate that is too large can't be tuned, nor measured after XLA has shrunk it.
        if not (self.runs and alone) or self.quirks.autotunes or self.quirks.rematerializes:
            return self.compile(jitted)
        traced = jitted.trace(*self.types)
        return self.measure(traced.lower(), traced.jaxpr.jaxpr, self.types, options={})

    def measure(
        self,
        lowered: jax.stages.Lowered,
        jaxpr: Any,
        types: Sequence[Any],
        *,
        options: Mapping[str, Any] | None = None,
        to_run: bool = False,
        limit: int | None = None,
    ) -> Compiled:
        """Compiles and measures what was lowered for this target, with its `run_options`.

        Args:
            lowered: The program.
            jaxpr: What it was lowered from.
            types: Those of its arguments.
            options: Further options, if not those of a trial.
            to_run: Whether to compile it as `executable` does, if the devices are attached.
            limit: For that, the most bytes of each device.
        """
        if options is None:
            options = self.required_options | trial_options(self.platform)

        def build() -> jax.stages.Compiled | running.Executable:
            if to_run and (local := self._local()):
                return running.executable(lowered, limit, local, alone=not self._spans_processes)
            return runtime.build(lowered, options)

        # The result outlives this target, and must not keep its constants alive.
        bare = dataclasses.replace(self, types=(), constants={})
        try:
            return trial(
                lowered,
                jaxpr,
                types,
                platform=self.platform,
                build=build,
                speeds=self.speeds,
                calibrate=bare.calibrated_speeds,
                devices=self.devices,
            )
        except jax.errors.JaxRuntimeError as error:
            if "__cudnn$" in lowered.as_text() and (obstacle := self.cudnn_obstacle()):
                raise ImportError(obstacle) from error
            raise

    def _lower(
        self, function: Callable[..., Any], arguments: Sequence[Any], donated: Sequence[int]
    ) -> tuple[Any, Any]:
        try:
            return self._anchored(function, arguments, donated)
        except ValueError as error:
            if not messages.is_about_devices(error):
                raise
            if self.chip:
                raise ValueError(
                    f"The loss names attached devices, so it can't be compiled for {self.chip}. "
                    "Give its sharding constraints and shard_maps mesh.abstract_mesh, not mesh."
                ) from error
        traced = jax.jit(function, donate_argnums=donated).trace(*arguments)
        return traced, traced.lower()

    def _anchored(
        self, function: Callable[..., Any], arguments: Sequence[Any], donated: Sequence[int]
    ) -> tuple[Any, Any]:
        """The arguments may have no devices, so one more, which is not read, brings them."""
        anchored = jax.jit(
            lambda _, *arguments: function(*arguments),
            keep_unused=True,
            donate_argnums=[1 + place for place in donated],
        )
        traced = anchored.trace(where.anchor(self.hardware), *arguments)
        return traced, traced.lower()


def check_device(device: Any) -> Any:
    """A user's `device`: None, a JAX device, or a name in `CHIPS`, whose compiler is loaded."""
    if isinstance(device, str):
        name = chip_name(device)
        unattached(name)
        return name
    if device is not None and not isinstance(device, jax.Device):
        raise TypeError(
            f"device={device!r} must be a JAX device, such as jax.devices()[0], or one of: "
            f"{', '.join(CHIPS)}."
        )
    return device


def target_of(inputs: Sequence[Any], device: Any, *, arguments: int) -> Target:
    """Finds the target.

    Args:
        inputs: Arrays, tracers or `ShapeDtypeStruct`s.
        device: The user's choice, or None for where the inputs are.
        arguments: The concrete inputs from this position on are closed over by a jitted step.
    """
    device = check_device(device)
    chip = device if isinstance(device, str) else None
    shardings = [where.sharding_of(x) for x in inputs]
    ambient = jax.sharding.get_abstract_mesh()
    count = max(ambient.size, 1, *(s.num_devices for s in shardings if s is not None))
    hardware = unattached(chip, count) if chip else _attached(shardings, device, count)
    if chip is None and compile_only(hardware[0]):
        chip = chip_of(hardware[0])
    manual = ambient if ambient.manual_axes else None

    def type_of(x: Any, sharding: Any) -> Any:
        aval = jax.typeof(x)
        if manual or not isinstance(aval, ShapedArray):
            return aval
        if device is not None:
            spread = isinstance(sharding, NamedSharding) and sharding.num_devices == count
            sharding = NamedSharding(sharding.mesh.abstract_mesh, sharding.spec) if spread else None
        return jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type
        )

    types = tuple(map(type_of, inputs, shardings))
    constants = {
        i: x
        for i, x in enumerate(inputs)
        if i >= arguments
        and isinstance(types[i], jax.ShapeDtypeStruct | ShapedArray)
        and not isinstance(x, Tracer | jax.ShapeDtypeStruct)
        and shardings[i] is None
    }
    absent = sum(
        where.bytes_per_device(like)
        for x, like in zip(inputs, types, strict=True)
        if chip or not isinstance(x, jax.Array)
    )
    return Target(tuple(hardware), chip, types, constants, absent, manual)


def _attached(shardings: Sequence[Any], device: Any, count: int) -> list[Any]:
    """The `count` devices that the inputs are on, unless `device` is of another platform."""
    found = max(map(where.devices_of, shardings), key=len, default=[])
    chosen = device or next(iter(found), None) or jax.config.jax_default_device
    if chosen is None or isinstance(chosen, str):
        chosen = jax.local_devices(backend=chosen)[0]
    if count == 1:
        return [chosen]
    same = len(found) == count and found[0].platform == chosen.platform
    return found if same else where.attached(count, chosen)
