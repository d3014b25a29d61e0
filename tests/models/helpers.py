import jax
import numpy as np


def random_like(tree):
    """Random everywhere, as initial biases and scales would hide a mix-up between them."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda s: rng.normal(0, 0.3, s.shape).astype(np.float32), tree)


def assert_close(found, expected, *, atol=1e-5):
    def check(a, b):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=atol, equal_nan=False)

    jax.tree.map(check, found, expected)


def jit(fun, **options):
    """Skips the tuning of machine code, which is most of a test's time and moves no buffer."""
    return jax.jit(fun, compiler_options={"xla_backend_optimization_level": 0}, **options)


LLAMA = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 20}
LLAMA |= {"bos_token_id": 1, "eos_token_id": 2}
