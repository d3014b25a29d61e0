"""The planner benchmark's models: for each, the name of its builder and its sizes."""

_SMALL = {"width": 256, "heads": 4, "vocab": 8192}
CASES = {
    "GPT-2": ("gpt2", {"batch": 8, "length": 256, "layers": 4, **_SMALL}),
    "Llama": ("decoder", {"batch": 1, "length": 2048, "layers": 6, "llama": True, **_SMALL}),
    "scanned": ("decoder", {"batch": 4, "length": 512, "layers": 6, "scanned": True, **_SMALL}),
    "BART": ("bart", {"batch": 8, "length": 256, "layers": 2, **_SMALL}),
    "ViT": (
        "vit",
        {
            "batch": 16,
            "size": 112,
            "patch": 8,
            "width": 192,
            "layers": 4,
            "heads": 3,
            "classes": 100,
        },
    ),
    "U-Net": ("unet", {"batch": 4, "size": 128, "width": 16, "levels": 3}),
    "DenseNet": ("densenet", {"batch": 16, "size": 32, "growth": 12, "depth": 6}),
    "MoE": (
        "moe",
        {
            "batch": 2,
            "length": 1024,
            "width": 128,
            "layers": 4,
            "heads": 4,
            "vocab": 4096,
            "experts": 4,
        },
    ),
    "LSTM": ("lstm", {"batch": 32, "length": 2000, "width": 128, "vocab": 64}),
}

# These have no twin in PyTorch.
MORE_CASES = {
    "SSM": (
        "state_space",
        {"batch": 4, "length": 256, "width": 128, "layers": 4, "state": 8, "vocab": 2048},
    ),
    "ODE": ("neural_ode", {"batch": 512, "width": 32, "hidden": 128, "steps": 100}),
    "forces": ("force_field", {"atoms": 1024, "edges": 16384, "width": 128, "layers": 4}),
    "CLIP": (
        "contrastive",
        {"batch": 128, "length": 32, "width": 128, "layers": 3, "heads": 4, "vocab": 4096},
    ),
}

# The builders whose loss is a mean over examples that never meet, and the axis of those. In the
# others, batch statistics, routing, edges or negatives would change with gradient accumulation.
BATCH_AXIS = {
    **dict.fromkeys(["gpt2", "decoder", "bart", "vit", "state_space", "neural_ode"], 0),
    "lstm": 1,
}
# Those that end in logits for each token, of which a loss can take a chunk at a time.
LANGUAGE_MODELS = {"gpt2", "decoder", "bart", "moe", "state_space"}
