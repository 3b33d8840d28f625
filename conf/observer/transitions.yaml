model: surprise_ppl.observers:transitions
# A null argument comes from the data's column of that name, its default, or the data's scale.
classes: null
concentration: null
