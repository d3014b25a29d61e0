"""From a graph to a Pareto front of schedules. Nothing here imports JAX."""
