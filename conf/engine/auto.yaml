# The cheapest engine that is exact enough.
name: auto
