"""Process settings, CPU and memory limits, cancellation, progress and lazy imports."""
