"""Proving which rows of a step are dead, and choosing the loops that skip them.

Take `loss = sum(f(x) * mask)`, where `f` works on each row by itself. `zeros` runs with the step,
and finds that the cotangent of `f(x)` is zero wherever `mask` is. `needs` runs against it, and
finds that no result reads `f(x)` there, or any value inside `f`. Both give formulas of the step's
inputs, in the terms of `algebra`, so one program serves every batch. `regions` then gathers the
nodes of `f` and of its transpose into loops over the live rows.
"""
