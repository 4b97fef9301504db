"""Array maths: the papers' measures, scores and the probe."""
