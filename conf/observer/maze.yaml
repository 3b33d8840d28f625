model: surprise_ppl.observers:maze
# A null argument comes from the data's column of that name, its default, or the task.
room: null
rooms: null
concentration: null
