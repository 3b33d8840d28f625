"""Every rule on the volatile tasks of Liakoni, Modirshanechi, Gerstner & Brea (2021)."""
