"""The figures of `experiment=gaussian`, `experiment=maze` and `experiment=volatile`."""
