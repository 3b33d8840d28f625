model: surprise_ppl.learners:WinStayLoseShift
stay: 1.0
shift: 1.0
arms: 2
threshold: 0.0  # an outcome above it is a win
