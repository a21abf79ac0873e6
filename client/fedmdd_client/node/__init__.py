"""The node process that runs at a site, and its connection to the server."""
