"""The event store, shared by the server, the commands and the dashboard. It has all of the server's SQL."""
