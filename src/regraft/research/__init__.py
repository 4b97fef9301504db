"""Pretraining, diagnosis and studies: the papers' objectives, measures and experiments."""
