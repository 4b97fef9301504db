"""The intervals, rankings and bounds that the metrics of several tasks share."""
