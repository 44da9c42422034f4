"""Settings and presets, the run directory, the loop, and the launcher."""
