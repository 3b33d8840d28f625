"""The grid engine: every discrete hypothesis, times adaptive quadrature over up to three dimensions."""
