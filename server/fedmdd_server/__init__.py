"""The coordinator: the ServerApp, its gRPC Grid, the site registry and the event store."""

import fedmdd_common as fedmdd_common  # disables telemetry before Flower loads
