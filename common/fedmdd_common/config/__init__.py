"""The study, its settings tables and presets, and the registries of encoders, tasks and jobs."""
