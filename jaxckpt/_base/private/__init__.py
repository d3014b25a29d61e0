"""All that reads a private detail of JAX, Flax or Equinox, which any release may change.

Such a change is usually silent: a class's name or an error's text just stops matching. So each
detail has a test in `tests/base/test_private.py`, or in `tests/sharding` if it takes two devices.
The parameters of primitives are declared in `_planner/ir/ops` instead, where one that is not known
leaves its equation whole.

`classes`, `messages` and `stacks` import nothing of JAX, so that the planner's IR can use them.
"""
