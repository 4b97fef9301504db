"""The search that `--time` and `--unlabelled` start: it proposes changes to a ridge head, and keeps the best."""
