"""What `job=fit`, `job=compare` and `job=recover` share."""
