model: surprise_ppl.observers:von_mises
# A null argument comes from the data's column of that name, or its default. The first two have none.
concentration: null
period: null
prior_mean: null
prior_concentration: null
