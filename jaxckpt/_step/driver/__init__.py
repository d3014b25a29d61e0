"""From a traced step and its budgets to a verified program."""
