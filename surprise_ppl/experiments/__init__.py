"""The `surprise-ppl` command: its configuration, its jobs and their run folders."""
