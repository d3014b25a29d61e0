import pytest

from jaxckpt._planner.devices.target import Target


@pytest.fixture
def compiles(monkeypatch):
    """A list that grows each time the planner compiles a step to measure it."""
    calls, real = [], Target.measure

    def counted(self, *args, **kwargs):
        calls.append(self)
        return real(self, *args, **kwargs)

    monkeypatch.setattr(Target, "measure", counted)
    return calls


@pytest.fixture(autouse=True)
def no_plan_is_dropped(caplog):
    """The planner goes on past its own errors, which would hide them. See `driver/faults.py`."""
    yield
    records = caplog.get_records("call")
    faults = [r for r in records if hasattr(r, "fault") or "is left whole" in str(r.msg)]
    assert not [record.getMessage() for record in faults]
