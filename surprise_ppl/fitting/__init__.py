"""Parameters from behaviour: fitting, comparing, simulating and recovering."""
