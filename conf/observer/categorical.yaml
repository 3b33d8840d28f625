model: surprise_ppl.observers:categorical
# A null argument comes from the data's column of that name, its default, or the data's scale.
classes: null
concentration: null
