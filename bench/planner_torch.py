"""The planner benchmark's models in PyTorch, under its checkpoint and its memory budget.

Prints, as JSON, each method's peak bytes, share of the plain peak, extra FLOPs and relative time.
"""

import functools
import json
import os
import sys
import time

import torch
from torch import nn
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from bench.planner_cases import CASES

BUDGETS = (0.5, 0.1)


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class Attention(nn.Module):
    def __init__(self, width, heads, causal, rotary=False):
        super().__init__()
        self.norm, self.heads, self.causal, self.rotary = nn.RMSNorm(width), heads, causal, rotary
        self.q, self.k, self.v, self.o = (linear(width, width) for _ in range(4))

    def forward(self, x, context=None):
        h = self.norm(x)
        context = h if context is None else context
        q, k, v = (
            y.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for y in (self.q(h), self.k(context), self.v(context))
        )
        if self.rotary:
            half = q.shape[-1] // 2
            angles = torch.arange(x.shape[1])[:, None] * 1e4 ** (-torch.arange(half) / half)
            cos, sin = angles.cos(), angles.sin()
            halves = (q.chunk(2, -1), k.chunk(2, -1))
            q, k = (torch.cat([a * cos - b * sin, a * sin + b * cos], -1) for a, b in halves)
        scores = q @ k.mT / q.shape[-1] ** 0.5
        if self.causal:
            scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=bool).triu(1), -1e30)
        return x + self.o((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, width, heads, *, causal=True, llama=False, cross=False, experts=0):
        super().__init__()
        hidden = width * 11 // 4 if llama else 4 * width
        self.attend, self.norm = Attention(width, heads, causal, llama), nn.RMSNorm(width)
        self.cross = Attention(width, heads, False) if cross else None
        self.gate = linear(width, hidden) if llama else None
        self.router = linear(width, experts) if experts else None
        stack = (experts,) if experts else ()
        self.up = nn.Parameter(torch.randn(*stack, width, hidden) / width**0.5)
        self.down = nn.Parameter(torch.randn(*stack, hidden, width) / hidden**0.5)

    def forward(self, x, context=None):
        x = self.attend(x)
        x = self.cross(x, context) if self.cross else x
        h = self.norm(x)
        if self.router:
            return x + self.route(h.flatten(0, 1)).view_as(x)
        hidden = F.silu(self.gate(h)) * (h @ self.up) if self.gate else F.gelu(h @ self.up)
        return x + hidden @ self.down

    def route(self, h):
        experts = len(self.up)
        capacity = len(h) * 5 // (4 * experts)
        odds, expert = self.router(h).softmax(-1).max(-1)
        slot = F.one_hot(expert, experts).cumsum(0).gather(1, expert[:, None])[:, 0] - 1
        fits, at = (slot < capacity)[:, None], (expert, slot.clamp(max=capacity - 1))
        queues = h.new_zeros(experts, capacity, h.shape[1]).index_put(at, h * fits, accumulate=True)
        return (F.gelu(queues @ self.up) @ self.down)[at] * fits * odds[:, None]


def language_model(
    *, batch, length, width, layers, heads, vocab, encoder=False, scanned=False, **kind
):
    embed, norm = nn.Embedding(vocab, width), nn.RMSNorm(width)
    first = [Layer(width, heads, causal=False) for _ in range(layers * encoder)]
    second = [Layer(width, heads, cross=encoder, **kind) for _ in range(layers)]
    tokens = torch.randint(vocab, (batch, length))

    def loss(call):
        context = functools.reduce(lambda x, f: call(f, x), first, embed(tokens)) if first else None
        x = functools.reduce(lambda x, f: call(f, x, context), second, embed(tokens))
        return F.cross_entropy((norm(x) @ embed.weight.T).flatten(0, 1), tokens.flatten())

    return loss, [embed, norm, *first, *second]


def vit(*, batch, size, patch, width, layers, heads, classes):
    embed, head = linear(3 * patch * patch, width), linear(width, classes)
    blocks = [Layer(width, heads, causal=False) for _ in range(layers)]
    patches = torch.randn(batch, (size // patch) ** 2 + 1, 3 * patch * patch)
    labels = torch.randint(classes, (batch,))

    def loss(call):
        x = functools.reduce(lambda x, f: call(f, x), blocks, embed(patches))
        return F.cross_entropy(head(x[:, 0]), labels)

    return loss, [embed, head, *blocks]


class Joined(nn.Sequential):
    def forward(self, *pieces):
        return super().forward(torch.cat(pieces, 1))


def conv(inputs, outputs, side):
    return nn.Conv2d(inputs, outputs, side, padding=side // 2, bias=False)


def activate(width):
    return nn.BatchNorm2d(width, track_running_stats=False), nn.ReLU()


def unet(*, batch, size, width, levels, classes=4):
    def double(a, b):
        return Joined(conv(a, b, 3), *activate(b), conv(b, b, 3), *activate(b))

    widths = [width << level for level in range(levels + 1)]
    down = [double(a, b) for a, b in zip([3, *widths], widths, strict=False)]
    up, head = [double(3 * n, n) for n in reversed(widths[:-1])], conv(width, classes, 1)
    images, labels = torch.randn(batch, 3, size, size), torch.randint(classes, (batch, size, size))

    def loss(call):
        skips = [call(down[0], images)]
        for block in down[1:]:
            skips.append(call(block, F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for block in up:
            x = call(block, skips.pop(), F.interpolate(x, scale_factor=2))
        return F.cross_entropy(head(x), labels)

    return loss, [*down, *up, head]


def densenet(*, batch, size, growth, depth, classes=10):
    blocks, width, wide = [], 2 * growth, 4 * growth
    for _ in range(3):
        widths = range(width, width + depth * growth, growth)
        layers = [
            Joined(*activate(n), conv(n, wide, 1), *activate(wide), conv(wide, growth, 3))
            for n in widths
        ]
        width = widths.stop // 2
        blocks.append([*layers, Joined(*activate(widths.stop), conv(widths.stop, width, 1))])
    stem, head = conv(3, 2 * growth, 3), linear(width, classes)
    images, labels = torch.randn(batch, 3, size, size), torch.randint(classes, (batch,))

    def loss(call):
        x = stem(images)
        for block in blocks:
            pieces = [x]
            for layer in block:
                pieces.append(call(layer, *pieces))
            x = F.avg_pool2d(pieces[-1], 2)
        return F.cross_entropy(head(x.mean((2, 3))), labels)

    return loss, [stem, head, *(layer for block in blocks for layer in block)]


def lstm(*, batch, length, width, vocab):
    embed, recurrent, head = (
        nn.Embedding(vocab, 4 * width),
        linear(width, 4 * width),
        linear(width, vocab),
    )

    def step(h, c, token):
        i, f, g, o = (embed(token) + recurrent(h)).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h, c, F.cross_entropy(head(h), token)

    def loss(call):
        h = c = torch.zeros(batch, width)
        total = 0
        for token in torch.randint(vocab, (length, batch)):
            h, c, term = call(step, h, c, token)
            total = total + term
        return total / length

    return loss, [embed, recurrent, head]


BUILDERS = {
    **dict.fromkeys(("gpt2", "decoder", "moe"), language_model),
    "bart": functools.partial(language_model, encoder=True),
    **{builder.__name__: builder for builder in (vit, unet, densenet, lstm)},
}


def measure(loss, parameters):
    """The peak besides the gradients, the matmul and convolution FLOPs, and the best time."""

    def step():
        start = time.perf_counter()
        torch.autograd.grad(loss(), parameters, allow_unused=True)
        return time.perf_counter() - start

    seconds = min(step() for _ in range(3))
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, record_shapes=True
    ) as trace:
        step()
    used = peak = work = 0
    for event in sorted(trace.profiler.kineto_results.events(), key=lambda e: e.start_ns()):
        name, shapes = event.name(), event.shapes()
        if name == "[memory]":
            used += event.nbytes()
            peak = max(peak, used)
        elif name in ("aten::mm", "aten::bmm"):
            work += 2 * torch.Size(shapes[0]).numel() * shapes[1][-1]
        elif name in ("aten::convolution", "aten::convolution_backward"):
            backward = name.endswith("backward")
            image, kernel = map(torch.Size, shapes[backward : backward + 2])
            work += (2 + 2 * backward) * image.numel() // image[1] * kernel.numel()
    return peak - sum(4 * p.numel() for p in parameters), work, seconds


def main(name):
    builder, sizes = CASES[name]
    loss, modules = BUILDERS[builder](**sizes)
    parameters = [p for module in modules for p in module.parameters()]
    plain = functools.partial(loss, lambda block, *args: block(*args))
    by_block = functools.partial(loss, functools.partial(checkpoint, use_reentrant=False))
    found = {
        "torch": measure(plain, parameters),
        "torch.utils.checkpoint": measure(by_block, parameters),
    }
    # torch.compile would unroll the recurrence's thousands of steps.
    for budget in BUDGETS if builder != "lstm" else ():
        torch.compiler.reset()
        with torch._functorch.config.patch(activation_memory_budget=budget):
            compiled = torch.compile(plain, backend="aot_eager_decomp_partition")
            found[f"torch.compile, budget {budget}"] = measure(compiled, parameters)
    memory, work, seconds = found["torch"]
    rows = {m: [a, a / memory, max(b / work - 1, 0), c / seconds] for m, (a, b, c) in found.items()}
    version = torch.__version__.partition("+")[0]
    print(json.dumps(rows | {"setting": f"PyTorch {version}, {os.cpu_count()} cores"}))


if __name__ == "__main__":
    main(sys.argv[1])
