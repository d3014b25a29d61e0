"""`make gpu-check`: what only a real card can show, in one table, in under ten minutes.

To add rows, put a module in `checks/` that has a dict `CHECKS` of `rows.Check`s by name. It may
import only what JAX, flax, optax and torch bring, and must be quick when `setting.toy` is set.
"""

from bench.gpu_check.spares import fit_spares

# Before anything imports jaxckpt, in each worker too.
SPARES = fit_spares()
