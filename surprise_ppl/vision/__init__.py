"""Surprise maps of video, and their scores against gaze."""
