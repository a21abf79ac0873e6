"""Run history, alerts, the event log and the dashboard."""
