"""`Flow`, and the flows that need no training: exact and imported ones."""
