"""One module for each chapter. Its `build(desk)` rewrites that chapter's figures and tables."""
