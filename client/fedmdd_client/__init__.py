"""The client package: a site's ClientApp, node process, policy and records."""

import fedmdd_common as fedmdd_common  # disables telemetry before Flower is imported
