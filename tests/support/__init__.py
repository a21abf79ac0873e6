"""Fixtures, fakes and process helpers that the tests and benchmarks share."""
