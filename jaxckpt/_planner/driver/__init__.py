"""From a budget to a plan: solve, compile, verify."""
