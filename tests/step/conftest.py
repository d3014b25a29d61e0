import logging

import pytest


@pytest.fixture(autouse=True)
def no_plan_is_dropped(caplog):
    """The search goes on past a program that fails to compile, which would hide a fault."""
    caplog.set_level(logging.INFO, "jaxckpt.planner")
    yield
    ours = (r for r in caplog.get_records("call") if r.name.startswith("jaxckpt"))
    assert not [r.getMessage() for r in ours if r.levelno >= logging.WARNING]
