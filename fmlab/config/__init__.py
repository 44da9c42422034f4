"""What a user can set, and the presets."""
