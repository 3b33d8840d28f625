"""`belief_draws` and `check_engine`: an observer's belief as a tempered posterior."""
