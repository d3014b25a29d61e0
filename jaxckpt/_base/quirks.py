"""How XLA's compilers differ, by platform and version."""

import dataclasses
import functools

import jax


@dataclasses.dataclass(frozen=True)
class Quirks:
    """What a program for one platform must allow for.

    Attributes:
        barriers_hold: XLA respects `optimization_barrier`. Older CPU compilers drop it too early.
        hoists_pooling_indices: A max-pool's gradient is expanded with index arrays, which are held
            all step long unless it is in a computation of its own.
        slow_convolutions_in_loops: Inside a loop or a branch, only one layout has a fast kernel.
        slow_fused_transposes: A matmul's left operand is transposed by a kernel of its own. Fused
            with that operand's arithmetic, it reads every input out of order, several times slower.
        widens_matmuls: Every matmul of half-precision operands can give a float32 result.
        miscompiles_scatter_sums: A sharded scatter-add, such as an embedding's gradient, comes out
            wrong if a loop adds it up and XLA moves its all-reduce out of that loop.
            See https://github.com/openxla/xla/issues/49143.
        miscompiles_shifted_updates: In an array with an axis of length 1, a window is written in
            place even if what is written comes from another window that overlaps it.
        temporaries_omit_buffers: Some buffers are in the compiler's peak, but not in its
            temporaries.
        separate_host_memory: Moving an array to the host frees the device's memory.
        rematerializes: The compiler recomputes values by itself when a program is too large.
        autotunes: The compiler times kernels on the device, with buffers of their real sizes. The
            hosts of a job share that work, and each waits for the others to compile the program.
        assigns_buffers_before_llvm: Unoptimized machine code gives the same memory, sooner.
        pool_grows: The allocator can take more than its first 75% of the card, by default.
        miscompiles_host_slices: In a loop, a slice of an array on the host is copied from the place
            that the counter names, whatever function of the counter its offset is. So a backward
            scan reads its rows in forward order. See https://github.com/openxla/xla/pull/46308.
        shard_map_gathers: A `shard_map` over some mesh axes gathers its operands over the other
            explicit ones.
    """

    barriers_hold: bool
    hoists_pooling_indices: bool
    slow_convolutions_in_loops: bool
    slow_fused_transposes: bool
    widens_matmuls: bool
    miscompiles_scatter_sums: bool
    miscompiles_shifted_updates: bool
    temporaries_omit_buffers: bool
    separate_host_memory: bool
    rematerializes: bool
    autotunes: bool
    assigns_buffers_before_llvm: bool
    pool_grows: bool
    miscompiles_host_slices: bool
    shard_map_gathers: bool


def quirks_of(platform: str | None = None) -> Quirks:
    """The quirks of a device's `platform`, or of the default backend, in this version of JAX."""
    return _quirks(platform or jax.default_backend(), jax.__version_info__[:3])


@functools.cache
def _quirks(platform: str, version: tuple[int, ...]) -> Quirks:
    cpu, tpu = platform == "cpu", platform == "tpu"
    gpu = platform in ("gpu", "cuda", "rocm")
    return Quirks(
        barriers_hold=not cpu or version >= (0, 12, 1),
        hoists_pooling_indices=not tpu,
        slow_convolutions_in_loops=cpu,
        slow_fused_transposes=cpu,
        widens_matmuls=not cpu,
        # Seen with libtpu 0.0.48. No release is known to be free of it.
        miscompiles_scatter_sums=tpu,
        miscompiles_shifted_updates=cpu,
        temporaries_omit_buffers=tpu,
        separate_host_memory=not cpu,
        rematerializes=gpu or tpu,
        autotunes=gpu,
        assigns_buffers_before_llvm=cpu,
        pool_grows=gpu and version >= (0, 12, 1),
        miscompiles_host_slices=gpu and version < (0, 11, 1),
        shard_map_gathers=version < (0, 12, 1),
    )
