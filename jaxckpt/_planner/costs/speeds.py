"""How long one kernel takes on each kind of device.

Each method is a roofline: the kernel's start, plus its arithmetic or its memory traffic, whichever
takes longer. Near the corner neither hides the other fully, so the two are joined by a p-norm.

Plans are chosen with the fixed figures in `REFERENCE`, so that every host reaches the same plan.
Those of the H100, A100 and L40S are fitted to measured kernels by `python -m bench.speeds`. The
other cards' are their published peaks, at the share that the nearest fitted card reaches.
"""

import dataclasses
import functools
import re

# How often a ring sends each device's share of the array, in units of (devices - 1) / devices.
_PASSES = {"all-reduce": 2, "all-gather": 1, "reduce-scatter": 1, "all-to-all": 1}
# glibc uses a freed block of up to this size again, and maps a larger one anew.
_KEPT_BY_MALLOC = 32 << 20


@dataclasses.dataclass(frozen=True)
class Speeds:
    """What one kind of device sustains, in FLOPs, bytes or elements a second, and in seconds.

    Attributes:
        half: FLOP/s of large matmuls in bfloat16 or float16.
        single: The same in float32, at JAX's default precision.
        double: The same in float64.
        eighth: The same in 8 bits or fewer.
        bandwidth: Bytes a second, read plus written, of main memory.
        costly: Elements a second of exp, tanh and the like.
        launch: The start of a kernel.
        trip: One iteration of a loop, besides its kernels.
        readback: The host's wait for a loop's test, and the restart of the idle card. It is an
            estimate, and is fitted to nothing.
        tile: A matmul's rows and columns are padded to a multiple of this.
        ramp: Filling and draining the pipeline costs this many more terms of each sum.
        idle: The last wave of tiles leaves cores idle, as if there were this many more results.
        overlap: The p of the norm. At 1, arithmetic and traffic add up.
        library: The start of a matmul, convolution or attention kernel, beyond `launch`.
        attention_share: Fused attention's share of the matmul rate.
        attention_ramp: The FLOPs that it loses for each byte that it moves. Each row of tiles fills
            the pipeline anew and ends in a half-masked tile, so short sequences are slower.
        attention_start: Its start, beyond that of a matmul.
        convolution_share: Convolutions' share of it.
        fewest_inputs: A convolution with fewer input features takes as long as with this many.
        fewest_outputs: The same for its output features.
        packing: Gathering its windows takes as long as this many more output features.
        line: The bytes that are read at once, however few are wanted. It is 0 where the compiler
            chooses layouts, as slices then need not be strided.
        cache: A kernel that moves no more bytes than this finds them in the cache.
        cache_bandwidth: Bytes a second from there.
        cache_edge: The power at which the share that is found there falls, beyond that size.
        link: Bytes a second that a device sends to its peers.
        link_ramp: It sends this many bytes at half that rate, and more at ever closer to it.
        hop: The latency of each step of a ring.
        host_link: Bytes a second between device and host, in each direction.
        paging: Seconds for each byte that a call allocates, if the system maps it anew each time.
        clock: Cycles a second, where the compiler counts cycles.
    """

    half: float
    single: float
    double: float
    eighth: float
    bandwidth: float
    costly: float
    launch: float = 3e-6
    trip: float = 3e-6
    readback: float = 20e-6
    tile: int = 64
    ramp: float = 0.0
    idle: float = 0.0
    overlap: float = 3.0
    library: float = 0.0
    attention_share: float = 0.62
    attention_ramp: float = 0.0
    attention_start: float = 0.0
    convolution_share: float = 0.6
    fewest_inputs: int = 1
    fewest_outputs: int = 1
    packing: int = 0
    line: int = 0
    cache: float = 0
    cache_bandwidth: float = 1.0
    cache_edge: float = 1.0
    link: float = 20e9
    link_ramp: float = 0.0
    hop: float = 0.8e-6
    host_link: float = 25e9
    paging: float = 0.0
    clock: float = 1e9

    def rate(self, dtype: str) -> float:
        """FLOP/s of large matmuls."""
        bits = _bits(dtype)
        if dtype.startswith("complex"):
            return (self.single if bits == 64 else self.double) / 4
        if bits > 16:
            return self.single if bits == 32 else self.double
        return self.half if bits == 16 else self.eighth

    def matmul(
        self, batch: int, m: int, n: int, k: int, dtype: str, traffic: float | None = None
    ) -> float:
        """`batch` products of [m, k] by [k, n], reading the operands and writing the result.

        `traffic` replaces their bytes, for a kernel that has other work fused into it.
        """
        if traffic is None:
            traffic = batch * (m * k + k * n + m * n) * _bits(dtype) / 8
        tile = self.tile
        results = batch * (m + -m % tile) * (n + -n % tile) + self.idle
        return self._roofline(2 * results * (k + self.ramp) / self.rate(dtype), traffic)

    def convolution(self, flops: float, traffic: float, dtype: str) -> float:
        """A convolution, or one of its gradients."""
        return self._roofline(flops / (self.convolution_share * self.rate(dtype)), traffic)

    def convolution_of(
        self, flops: float, inputs: int, outputs: int, traffic: float, dtype: str
    ) -> float:
        """The same, given its features. Each slice of the outputs gathers all the windows again."""
        columns = max(outputs, self.fewest_outputs) + self.packing
        padded = max(inputs, self.fewest_inputs) * columns
        return self.convolution(flops * padded / max(inputs * outputs, 1), traffic, dtype)

    def wasted(self, size: float, run: int, stride: int) -> float:
        """The bytes moved in vain for a slice of `size`, which has `run` bytes in each `stride`."""
        return size * max(min(self.line, stride) / max(run, 1) - 1, 0)

    def attention(self, flops: float, traffic: float, dtype: str) -> float:
        """Fused attention. `flops` are those really done: about half of all, if it is causal."""
        work = flops + self.attention_ramp * traffic
        rate = self.attention_share * self.rate(dtype)
        return self.attention_start + self._roofline(work / rate, traffic)

    def fusion(self, traffic: float, costly: float = 0) -> float:
        """An elementwise or reducing kernel, which evaluates `costly` transcendental elements."""
        moving, working = self._moving(traffic), costly / self.costly
        return self.launch + (moving + working if self.overlap == 1 else max(moving, working))

    def collective(self, kind: str, size: float, devices: int) -> float:
        """A collective among `devices`. See `bytes_sent` for `kind` and `size`."""
        if devices < 2:
            return 0.0
        steps = _PASSES.get(kind.replace("_", "-"), 0) * (devices - 1) or 1
        sent = bytes_sent(kind, size, devices)
        sending = (sent + (sent * self.link_ramp) ** 0.5) / self.link
        return 1.5 * self.launch + steps * self.hop + sending

    def transfer(self, size: float) -> float:
        """A copy to the host, or from it."""
        return self.launch + size / self.host_link

    def mapping(self, size: float) -> float:
        """Getting `size` bytes of temporaries from the system, at each call."""
        return max(size - _KEPT_BY_MALLOC, 0) * self.paging

    def _moving(self, traffic: float) -> float:
        if not self.cache or not traffic:
            return traffic / self.bandwidth
        # A step at the cache's size would make plans hinge on a figure that differs by machine.
        hits = min(1.0, self.cache / traffic) ** self.cache_edge
        return traffic * (hits / self.cache_bandwidth + (1 - hits) / self.bandwidth)

    def _roofline(self, working: float, traffic: float) -> float:
        moving = self._moving(traffic)
        longer, shorter = (working, moving) if working > moving else (moving, working)
        excess = (1 + (shorter / longer) ** self.overlap) ** (1 / self.overlap) if longer else 1
        return self.launch + self.library + longer * excess


def bytes_sent(kind: str, size: float, devices: int) -> float:
    """The bytes that each device sends in a collective.

    Args:
        kind: "all-reduce", "all-gather", "reduce-scatter" or "all-to-all". Any other kind, such as
            "collective-permute", sends its array once.
        size: The bytes of the operand or the result on one device, whichever is larger.
        devices: How many take part.

    Examples:
        >>> bytes_sent("all-reduce", 800, 8)
        1400.0
    """
    passes = _PASSES.get(kind.replace("_", "-"))
    return size if passes is None else passes * size * (devices - 1) / devices


@functools.cache
def _bits(dtype: str) -> int:
    found = re.search(r"\d+", dtype)
    return int(found[0]) if found else 8


_H100 = Speeds(
    half=802e12,
    single=401e12,
    double=55e12,
    eighth=1040e12,
    bandwidth=2.83e12,
    costly=2e12,
    ramp=120,
    idle=241e3,
    overlap=3.73,
    attention_share=0.78,
    attention_ramp=323,
    attention_start=7.4e-6,
    link=360e9,
    link_ramp=5.3e6,
    host_link=50e9,
)
_A100 = Speeds(
    half=254e12,
    single=127e12,
    double=17e12,
    eighth=254e12,
    bandwidth=1.93e12,
    costly=1.2e12,
    library=1.5e-6,
    ramp=93,
    idle=50e3,
    overlap=1.38,
    attention_share=0.72,
    link=230e9,
)
_L40S = Speeds(
    half=204e12,
    single=102e12,
    double=1.2e12,
    eighth=348e12,
    bandwidth=0.69e12,
    costly=2.8e12,
    launch=2.7e-6,
    idle=38e3,
    overlap=2.37,
    cache=17.8e6,
    cache_bandwidth=1.61e12,
    cache_edge=15,
    attention_share=0.72,
)


def _like(card: Speeds, half: float, bandwidth: float, **others: float) -> Speeds:
    """A card of the same build as another, whose arithmetic all scales alike."""
    rates = ("half", "single", "double", "eighth", "costly")
    scaled = {name: getattr(card, name) * half / card.half for name in rates}
    return dataclasses.replace(card, **(scaled | {"bandwidth": bandwidth} | others))


def _tpu(half: float, bandwidth: float, link: float, clock: float, tile: int = 128) -> Speeds:
    # At the default precision, float32 operands are rounded to bfloat16.
    return Speeds(
        half=0.9 * half,
        single=0.9 * half,
        double=half / 100,
        eighth=0.9 * half,
        bandwidth=0.8 * bandwidth,
        costly=1e12,
        launch=1e-6,
        trip=1e-6,
        readback=0.0,
        tile=tile,
        ramp=tile / 2,
        link=link,
        host_link=16e9,
        clock=clock,
    )


REFERENCE: dict[str, Speeds] = {
    # Fitted to the benchmark's timed steps, on two cores. Only the ratios bear on a plan.
    "cpu": Speeds(
        half=145e9,
        single=155e9,
        double=52e9,
        eighth=145e9,
        bandwidth=40e9,
        costly=0.74e9,
        launch=0.075e-6,
        trip=0.15e-6,
        readback=0.0,
        tile=8,
        ramp=6,
        idle=80,
        overlap=1,
        library=0.4e-6,
        convolution_share=1.0,
        fewest_inputs=8,
        fewest_outputs=16,
        packing=16,
        line=64,
        cache=1 << 20,
        cache_bandwidth=42e9,
        link=5e9,
        hop=10e-6,
        host_link=5e9,
        paging=0.41e-9,
    ),
    "a10g": _like(_A100, 63e12, 0.5e12, double=0.9e12, link=20e9),
    "a100": _A100,
    "a100-40gb": dataclasses.replace(_A100, bandwidth=1.37e12),
    "b200": _like(_H100, 1600e12, 6.5e12, double=35e12, costly=2.3e12, link=700e9),
    "h100": _H100,
    # Their published peaks in bfloat16 are 835 and 756 TFLOP/s, and the SXM card's is 989.
    "h100-nvl": _like(_H100, 677e12, 3.3e12, link=240e9),
    "h100-pcie": _like(_H100, 613e12, 1.69e12, link=40e9),
    "h200": dataclasses.replace(_H100, bandwidth=4.2e12),
    "l4": _like(_L40S, 68e12, 0.25e12, cache=8.9e6, cache_bandwidth=0.6e12),
    "l40s": _L40S,
    "rtx-4090": _like(_L40S, 160e12, 0.88e12, cache=13e6),
    "rtx-5090": _like(_L40S, 205e12, 1.55e12, cache_bandwidth=2.5e12, link=40e9, host_link=50e9),
    "tpu-v4": _tpu(275e12, 1.2e12, 270e9, 1.05e9),
    "tpu-v5e": _tpu(197e12, 0.82e12, 90e9, 1.5e9),
    "tpu-v5p": _tpu(459e12, 2.77e12, 540e9, 1.75e9),
    "tpu-v6e": _tpu(918e12, 1.64e12, 180e9, 1.75e9, tile=256),
}
