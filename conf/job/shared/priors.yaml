# @package job
priors:  # for the parameters that an entry of `models` leaves out
  m: LogNormal(-1.5,1.5)
  rate: Beta(1.5,1.5)
  retention: Beta(4,1)
  hazard: Beta(1,4)
