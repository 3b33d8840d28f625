"""Scoring maps against gaze. Tables become recordings, then saccades, then scores with intervals."""
