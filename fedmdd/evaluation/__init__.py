"""Evaluation on one machine: performance on held-out subjects, and the cost or gain of federated training."""
