"""Maps against eye movements: tables → landings → tallies for each clip → scores with intervals."""
