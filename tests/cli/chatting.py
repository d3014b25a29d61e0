"""A tiny chat model, and conversations for it."""

import datetime
import json
import string

import jax
import numpy as np

from jaxckpt._cli.corpus import tokenized
from jaxckpt._cli.notes import Notes
from jaxckpt._cli.sources import Source
from jaxckpt.models import Llama, LlamaConfig
from tests.models.helpers import LLAMA

SPECIAL = ["<s>", "</s>"]
VOCABULARY = [*SPECIAL, *string.ascii_lowercase, *string.digits, *" \n:+=[]é"]
TEMPLATE = (
    "{% for m in messages %}{{ bos_token }}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant:{% endif %}"
)


def save_tokenizer(folder, template=TEMPLATE):
    """One token for each character."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": i, "content": t, "special": True, **flags} for i, t in enumerate(SPECIAL)]
    model = {"type": "BPE", "vocab": {t: i for i, t in enumerate(VOCABULARY)}, "merges": []}
    stored = {"version": "1.0", "added_tokens": added, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def save_model(folder, **sizes):
    model = Llama(LlamaConfig(**LLAMA | {"max_position_embeddings": 64} | sizes))
    rng = np.random.default_rng(0)

    def draw(path, like):
        return rng.normal(path[-1].key == "scale", 0.1, like.shape).astype(np.float32)

    model.save_pretrained(jax.tree.map_with_path(draw, model.shapes()["params"]), folder)
    save_tokenizer(folder)


def turns(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": content} for i, content in enumerate(contents)]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


SUMS = [{"messages": turns(f"{a}+{b}", f"it is {a + b}")} for a in range(8) for b in range(5)]


def decode(tokens):
    return "".join(VOCABULARY[token] for token in tokens)


def read_corpus(path, tokenizer, today=None, *, most=2048, **options):
    """The tokens of a file of records, and what a run would say about it."""
    notes = Notes()
    records = Source(path, **options).read(notes)
    today = today or datetime.date.today()
    return tokenized(records, path, tokenizer, notes, today=today, most=most), notes.lines()


def marked(corpus, conversation=0):
    """Each example of a conversation, with its scored tokens in capitals."""
    return [
        "".join(decode([t]).upper() if s else decode([t]) for t, s in zip(*example, strict=True))
        for example in corpus.conversations[conversation][1]
    ]
