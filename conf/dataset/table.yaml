_target_: surprise_ppl.data.read_trials
path: ???         # a file, a glob, a list of files or a BIDS folder
columns: null     # {argument: column}
groups: null      # [column, ...] that split sequences
where: null       # {column: value or [values]} to keep
recode: null      # {column: {old: new}}
categories: null  # {column: [labels in order]}
events: null      # {event: pattern, ...}, where a trial is several rows
repeated: null    # first or last, of an event that recurs in a trial
subjects: null    # a table with a row for each subject, such as participants.tsv
new_run: null     # a column whose flags start a new run
sheet: null
header: null
footer: null
decimal: null
blank_rows: null
encoding: null    # of text files, if not UTF-8
