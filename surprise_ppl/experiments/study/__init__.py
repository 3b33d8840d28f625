"""What every job starts from: the observer, its data and the rule, with nothing left unset."""
