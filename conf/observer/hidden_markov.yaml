model: surprise_ppl.observers:hidden_markov
# A null argument comes from the data's column of that name, or from the data's classes.
switch: null
confusion: null
classes: null
