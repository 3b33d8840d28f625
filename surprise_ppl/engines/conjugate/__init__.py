"""The conjugate engine: beliefs as natural parameters, and every measure in closed form."""
