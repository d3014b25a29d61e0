"""Batches that are about half padding: the gradients, and the time beside the recipe's."""

import functools

from bench import padded, padded_cases
from bench.gpu_check.rows import Check, Row
from bench.llama import Sizes
from bench.padded_cases import Transformer
from bench.timing import ratio

_TOY = Sizes(16, 1, 2, 1, 8, 32, 64)
_DECODER = Transformer(Sizes(2048, 4, 32, 8, 64, 8192, 32768), card=True)
_ENCODER = Transformer(Sizes(1024, 6, 16, 16, 64, 2816, 30720), causal=False, card=True)
_CASES = {
    "chats": lambda: padded_cases.chats(_DECODER, 8, 4096),
    "rollouts": lambda: padded_cases.rollouts(_DECODER, 16, 1536),
    "masked words": lambda: padded_cases.masked_words(_ENCODER, 64, 512),
    "graphs": lambda: padded_cases.graphs(512, 2, 256, 2**15, 2**19),
}


def _timed(setting, case):
    chosen = padded_cases.chats(Transformer(_TOY), 4, 32) if setting.toy else case()
    # It raises if the gradients differ.
    times = padded.measured(chosen, rounds=1 if setting.toy else 3)["times"]
    yield Row("gradients, against the recipe's", "equal", "", True)
    for what, ours, theirs in (
        ("time over the recipe's", "plan", "recipe"),
        ("packed by hand, over the recipe's", "packed", "recipe"),
        ("a full batch, over no skipping", "plan, full", "no skipping, full"),
    ):
        yield Row(what, f"{ratio(times[ours], times[theirs]).median:.2f}x")


CHECKS = {
    name: Check(
        functools.partial(_timed, case=case), alone=True, on_cpu=name == "chats", seconds=150
    )
    for name, case in _CASES.items()
}
