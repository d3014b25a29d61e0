"""Errors of JAX, Flax and Equinox that have no class of their own, and are told by their text."""

import traceback


def is_from_no_tracing(error: Exception) -> bool:
    """Whether a jitted function had to trace, under `jax.no_tracing`."""
    return "no_tracing" in str(error)


def is_about_forward_mode(error: Exception) -> bool:
    """Whether `jax.jvp` met a `jax.custom_vjp`."""
    return "can't apply forward-mode" in str(error)


def is_about_while_loop(error: Exception) -> bool:
    """Whether `jax.grad` met a `lax.while_loop`."""
    return "Reverse-mode differentiation does not work for lax.while_loop" in str(error)


def is_about_devices(error: Exception) -> bool:
    """Whether a jitted function's arguments, or its body, name two sets of devices."""
    return "incompatible devices" in str(error)


def is_about_traced_shape(error: Exception) -> bool:
    """Whether a shape or a slice's bound was traced. That is a plain IndexError or TypeError."""
    return any(text in str(error) for text in ("static start/stop", "concrete values", "Tracer"))


def is_about_unknown_option(error: Exception) -> bool:
    """Whether XLA was given a compiler option that it doesn't have."""
    return "No such compile option" in str(error)


def is_from_lazy_keys(error: AssertionError) -> bool:
    """Whether an iterator over an array of keys was advanced while a function was traced."""
    frames = traceback.extract_tb(error.__traceback__)
    return any(frame.filename.endswith("prng.py") and frame.name == "<genexpr>" for frame in frames)


def equinox_message(error: Exception) -> str | None:
    """The message of the `equinox.error_if` that stopped a compiled program, if one did."""
    _, found, message = str(error).partition("_EquinoxRuntimeError: ")
    return message if found else None
