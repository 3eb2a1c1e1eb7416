"""`record` and `Replay`: any teacher's outputs for any data set, in the store that classifiers use."""
