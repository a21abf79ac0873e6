"""The coordinator's web pages, JSON API and Prometheus metrics. All come from the event store."""
