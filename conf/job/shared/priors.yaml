# @package job
priors:  # for the parameters that an entry of `models` leaves out
  m: LogNormal(-1.5,1.5)
  rate: Beta(1.5,1.5)
  retention: Beta(4,1)
  hazard: Beta(1,4)
  associability_rate: Beta(1.5,1.5)
  omega2: Normal(-3,4)
  omega3: Normal(-6,4)
  volatility: LogNormal(-2,3)
