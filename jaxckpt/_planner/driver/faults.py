"""What happens when the planner's own code fails.

The user's step has been traced and compiled by then. So an error in solving, emitting or describing
a plan is our fault, and other plans may well be free of it. It is logged, and the planner goes on.
The tests fail on any such log.
"""

import contextlib
import logging
import traceback
from collections.abc import Callable, Iterable, Iterator

import jax

from jaxckpt._base.errors import DeviceError

log = logging.getLogger("jaxckpt.planner")
# These are no faults of ours, and would be the same for every plan. A warning is raised only if the
# user has asked for that.
_PASSED_ON = (DeviceError, ImportError, MemoryError, Warning)


@contextlib.contextmanager
def tolerating(effect: str, faults: list[Exception] | None = None) -> Iterator[None]:
    """Logs an error in the block, with its `effect` for the user, and adds it to `faults`."""
    try:
        yield
    except _PASSED_ON:
        raise
    except Exception as error:
        verbose, cause = log.isEnabledFor(logging.INFO), _summary(error)
        log.warning("%s: %s", effect, cause, exc_info=verbose, extra={"fault": True})
        if faults is not None:
            faults.append(error)


def described(describe: Callable[[], Iterable[str]]) -> tuple[str, ...]:
    """Some lines about a plan, as far as they can be made. The plan is as good without them."""
    lines: list[str] = []
    with tolerating("A plan can't be described in full"):
        for line in describe():
            lines.append(line)
    return tuple(lines)


def our_fault(asked: object, error: Exception, plain: str) -> RuntimeError:
    """The error for a request that all plans have failed, if the step needs `plain` without one."""
    return RuntimeError(
        f"No plan could be made for {asked}, as each one failed inside jaxckpt. That is a fault in "
        f"jaxckpt, and not in your code. Please report it with this traceback, your version of JAX "
        f"({jax.__version__}) and, if you can, the step. The first failure was {_summary(error)}. "
        f"With no plan, the step needs {plain}."
    )


def _summary(error: Exception) -> str:
    return traceback.format_exception_only(error)[0].strip().partition("\n")[0]
