"""The public ways to run an observer: labelled arrays in and out, batching and precision."""
