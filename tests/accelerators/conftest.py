"""These tests compile for devices that are not attached, and run nothing."""

import jax

from jaxckpt._planner.devices.topologies import keep_tpu_offline

jax.config.update("jax_platforms", "cpu")
keep_tpu_offline()
