name: selective
max_error: null  # the largest share of answers that may be wrong
