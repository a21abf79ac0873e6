"""The transport between the server and the sites: the gRPC service, its Grid, and exchanges on any Grid."""
