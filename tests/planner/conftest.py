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
