"""A site's subjects during one run."""
