"""The aggregation that all jobs are built on, the selection of its sites, and the record of its progress."""
