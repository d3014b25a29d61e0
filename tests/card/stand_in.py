"""A card that runs on the CPU, and gives out memory as XLA's source says that a real one does.

It takes the place of `jaxckpt._planner.devices.runtime`. Its sizes are a real card's, but it only
keeps accounts, so a test can fill it with `hold` and run a small step in what is left.

| Behaviour | Source, in openxla/xla unless it says otherwise |
|---|---|
| Best fit; regions that double and are never returned | `tsl/framework/bfc_allocator.cc` |
| 75% of the card, and from jax 0.12.1 growth up to all of it | jax's `jaxlib/xla_client.py` |
| A pinned pool whose cap is read at the start | `pjrt/gpu/gpu_helpers.cc` |
| Tuning allocates a matmul's operands and two results | `backends/autotuner/config_runner.cc` |
"""

import gc
import math
import os
import re
import types

import jax

from jaxckpt._planner.devices import hardware, pinned, runtime

MiB, GiB = 1 << 20, 1 << 30
CARDS = {
    "NVIDIA GeForce RTX 4090": int(23.52 * GiB),
    "NVIDIA H100 80GB HBM3": int(79.19 * GiB),
    "NVIDIA L4": int(22.04 * GiB),
}
# What CUDA holds outside XLA's pool: at the start, and once a step's kernels have been loaded.
CONTEXT, LOADED = 400 * MiB, 700 * MiB
VARIABLES = pinned.CAP, pinned._OURS, "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"


class Pool:
    """XLA's allocator. `back(size)` takes a region from the system, or says that it can't."""

    def __init__(self, name, limit, first, back, *, contiguous=False):
        self.name, self.limit, self.regions, self.blocks = name, limit, [], {}
        self._coming, self._back, self._contiguous = first, back, contiguous

    @property
    def in_use(self):
        return sum(self.blocks.values())

    def _gaps(self):
        for region, end in enumerate(self.regions):
            at = 0
            for (_, start), size in sorted(b for b in self.blocks.items() if b[0][0] == region):
                yield start - at, region, at
                at = start + size
            yield end - at, region, at

    def allocate(self, size):
        size = max(size + -size % 256, 256)
        while not (fits := [gap for gap in self._gaps() if gap[0] >= size]):
            if not self._extend(size):
                kind = "host memory" if "host" in self.name else "memory"
                raise jax.errors.JaxRuntimeError(
                    f"RESOURCE_EXHAUSTED: Out of {kind} while trying to allocate {size} bytes "
                    f"with allocator {self.name} on device 0."
                )
        self.blocks[address := min(fits)[1:]] = size
        return address

    def _extend(self, size):
        left = self.limit - sum(self.regions)
        if self._contiguous and self.regions:
            more = size - [*self._gaps()][-1][0]
            grows = more <= left and self._back(more)
            self.regions[0] += more if grows else 0
            return grows
        size = 256 if self._contiguous else size
        if size > left:
            return False
        raised = size > self._coming
        while size > self._coming:
            self._coming *= 2
        region = min(self._coming, left)
        while not self._back(region):
            if (region := int(0.9 * region)) < size:
                return False
        self._coming *= 1 if raised else 2
        self.regions.append(region)
        return True


class StandIn:
    """A process that has imported jaxckpt and then started JAX, or the reverse if it is `late`.

    Args:
        patch: A `MonkeyPatch`.
        title: One of `CARDS`.
        version: JAX's.
        host: The free bytes of the host.
        late: See above.
        others: The bytes of the card that other processes hold.
        workspace: The bytes that tuned kernels add to a program.
        environment: The user's variables.
    """

    def __init__(
        self,
        patch,
        title="NVIDIA GeForce RTX 4090",
        version=(0, 12, 1),
        *,
        host=120 * GiB,
        late=False,
        others=0,
        workspace=0,
        **environment,
    ):
        self.title, self.total, self.host_free = title, CARDS[title], host
        self.workspace, self.built, self.ran = workspace, [], []
        self._outside, self._real = others + CONTEXT, {}
        self._phantoms = {runtime.CARD: [], runtime.HOST: []}
        self._others = others
        patch.setattr(jax, "__version_info__", version)
        patch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k not in VARIABLES})
        os.environ.update(environment)
        for name in ("platform", "statistics", "occupancy", "live_arrays", "build", "touch"):
            patch.setattr(runtime, name, getattr(self, name))
        patch.setattr(runtime, "title", lambda device: title)
        patch.setattr(hardware, "calibrated", lambda device, reference: reference)
        patch.setattr(pinned, "_pools", {})
        patch.setattr(pinned, "_visible_cards", lambda: 1)
        for module in (pinned, hardware):
            patch.setattr(module, "available_host_memory", lambda: self.host_free)

        patch.setattr(runtime, "has_started", lambda: late)
        pinned.raise_cap()
        self._start(version)

    def _start(self, version):
        share = os.environ.get("XLA_CLIENT_MEM_FRACTION")
        first = int(float(share or 0.75) * self.total)
        grows = version >= (0, 12, 1) and not share
        limit, cap = self.total if grows else first, int(os.environ.get(pinned.CAP, 64)) * GiB
        self.card = Pool("GPU_0_bfc", limit, first, self._back_card, contiguous=grows)
        self.pinned = Pool("xla_gpu_host_bfc", cap, 2 * MiB, self._back_host)
        self._pools = {runtime.CARD: self.card, runtime.HOST: self.pinned}
        # Earlier tests' arrays are not this process's.
        self._foreign = jax.live_arrays("cpu")

    def _back_card(self, size):
        return sum(self.card.regions) + size + self._outside <= self.total

    def _back_host(self, size):
        # Linux doesn't refuse to pin too much: it ends the process.
        assert size <= self.host_free, "The host ran out of memory."
        self.host_free -= size
        return True

    def hold(self, size, kind=runtime.CARD):
        """Allocates an array that is only on the books. Returns a function that frees it."""
        address = self._pools[kind].allocate(size)
        self._phantoms[kind].append(size)
        return lambda: (self._pools[kind].blocks.pop(address), self._phantoms[kind].remove(size))

    def _count_arrays(self):
        """Brings the accounts of the real arrays up to date."""
        # A CPU's array may be a view of another, which JAX lets go of at the next collection.
        gc.collect(0)
        foreign = set(map(id, self._foreign))
        arrays = (x for x in jax.live_arrays("cpu") if id(x) not in foreign)
        live = {(x.unsafe_buffer_pointer(), x.nbytes, x.sharding.memory_kind) for x in arrays}
        for key in self._real.keys() - live:
            address = self._real.pop(key)
            # On a card a result takes the block of a donated argument. A CPU may move it instead.
            if heir := next((k for k in live - self._real.keys() if k[1:] == key[1:]), None):
                self._real[heir] = address
            else:
                del self._pools[key[2]].blocks[address]
        for key in sorted(live - self._real.keys(), key=lambda key: key[1:]):
            self._real[key] = self._pools[key[2]].allocate(key[1])

    def borrow(self, *sizes, kind=runtime.CARD):
        """Allocates some blocks at once, and frees them."""
        self._count_arrays()
        pool, addresses = self._pools[kind], []
        try:
            addresses.extend(pool.allocate(size) for size in sizes if size)
        finally:
            for address in addresses:
                del pool.blocks[address]

    def launch(self, *sizes):
        """Starts a program with these temporaries and results."""
        self._outside = self._others + LOADED
        if not self._back_card(0):
            raise jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_OUT_OF_MEMORY: no kernel loads")
        self.borrow(*sizes)

    # The functions of `runtime`.

    def platform(self, device):
        return "gpu"

    def statistics(self, device):
        self._count_arrays()
        pool = self.card
        return {
            "bytes_limit": pool.limit,
            "bytes_in_use": pool.in_use,
            "pool_bytes": sum(pool.regions),
        }

    def occupancy(self, device):
        return runtime.Occupancy(self.total - sum(self.card.regions) - self._outside, self.total)

    def live_arrays(self, device, kind):
        self._count_arrays()
        return [*self._phantoms[kind], *(key[1] for key in self._real if key[2] == kind)]

    def touch(self, device, size, kind):
        self.borrow(size, kind=kind)

    def build(self, lowered, options):
        tuned = options.get("xla_gpu_autotune_level") != 0
        for types_ in re.findall(r"dot_general.*: (\(.*)", lowered.as_text()) if tuned else ():
            sizes = [_bytes(each) for each in re.findall(r"tensor<([^>]*)>", types_)]
            self.borrow(*sizes, sizes[-1])
        self.built.append(Program(self, lowered.compile(dict(options) or None), options, tuned))
        return self.built[-1]


def _bytes(tensor):
    *shape, dtype = tensor.split("x")
    return math.prod(map(int, shape)) * int(re.sub(r"\D", "", dtype)) // 8


class Program:
    """What the CPU compiled, with pinned arrays counted as a card's compiler counts them."""

    def __init__(self, card, compiled, options, tuned):
        self.options, self.tuned, self._card, self._compiled = options, tuned, card, compiled

    def __getattr__(self, name):
        return getattr(self._compiled, name)

    def memory_analysis(self):
        compiled, real = self._compiled, self._compiled.memory_analysis()

        def on_host(infos, shardings, wanted=lambda info: True):
            leaves = jax.tree.leaves(shardings, is_leaf=lambda sharding: sharding is None)
            return sum(
                math.prod(info.shape) * info.dtype.itemsize
                for info, sharding in zip(jax.tree.leaves(infos), leaves, strict=False)
                if getattr(sharding, "memory_kind", None) == runtime.HOST and wanted(info)
            )

        ins = compiled.args_info, compiled.input_shardings
        outs = on_host(compiled.out_info, compiled.output_shardings)
        donated = min(on_host(*ins, lambda info: info.donated), outs, real.alias_size_in_bytes)
        host = {"argument": on_host(*ins), "output": outs, "alias": donated, "temp": 0}
        sizes = {f"host_{part}_size_in_bytes": size for part, size in host.items()}
        for part, size in host.items():
            sizes[f"{part}_size_in_bytes"] = getattr(real, f"{part}_size_in_bytes") - size
        sizes["temp_size_in_bytes"] += self._card.workspace if self.tuned else 0
        return types.SimpleNamespace(**sizes)

    def __call__(self, *args, **kwargs):
        stats = self.memory_analysis()
        new = stats.output_size_in_bytes - stats.alias_size_in_bytes
        self._card.launch(stats.temp_size_in_bytes, max(new, 0))
        self._card.ran.append(self)
        return self._compiled(*args, **kwargs)
