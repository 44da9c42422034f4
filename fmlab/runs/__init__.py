"""Run directories: their format, and the flows that they hold."""
