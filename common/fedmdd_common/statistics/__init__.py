"""Subject-level metrics and their intervals, for a run's test-set evaluation and for `fedmdd evaluate`."""
