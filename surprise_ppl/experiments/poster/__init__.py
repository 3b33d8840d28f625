"""The experiments on the SMiLe poster of Faraji, Preuschoff and Gerstner, and tests of its claims."""
