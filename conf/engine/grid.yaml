name: grid
tolerance: 1.0e-7  # the error allowed in each box, as a share of the whole integral
boxes: null        # for each hypothesis; null suits the model
