"""The ways of fitting a model. Each takes a context, and returns a model with its out-of-fold scores."""
