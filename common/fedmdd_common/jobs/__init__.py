"""The jobs that a run can execute, and the stages that they request from sites."""
