"""Reading the plan files of formats 1 and 2.

Their request and their figures carry over. Their schedules number the nodes of graphs that are no
longer built, so unless such a plan is the plain step, it is made again when it is first used.
"""

from typing import Any

_PLAIN = {"Choice": {}}


def migrated(saved: dict[str, Any]) -> dict[str, Any]:
    """An older file's keys and values, as format 3 has them."""
    return _of_a_step(saved) if saved.get("scope") == "step" else _of_a_gradient(saved)


def _of_a_gradient(saved: dict[str, Any]) -> dict[str, Any]:
    request = {
        "memory": "min" if saved["least"] else saved["budget"],
        "offload": False,
        "objective": saved.get("objective", "flops"),  # Format 1 had no other.
        "fuse_attention": saved.get("fuse_attention", "auto"),
    }
    _, operations, signature, *_ = saved["identity"]
    return saved | {
        "request": list(map(list, request.items())),
        "identity": {"Identity": {"operations": operations, "signature": signature}},
        "choice": _PLAIN if saved["schedule"] is None else None,
        "variant": "",
    }


def _of_a_step(saved: dict[str, Any]) -> dict[str, Any]:
    request = zip(("memory", "host_memory", "offload"), saved["request"], strict=True)
    schedules, mode, *_ = saved["choice"]
    return saved | {
        "request": list(map(list, request)),
        "identity": {"Identity": {"signature": saved["types"]}},
        "choice": _PLAIN if not schedules and mode == "as written" else None,
    }
