"""Video files and arrays as upright RGB frames with their times."""
