"""The figures of `experiment=gaussian` and `experiment=maze`."""
