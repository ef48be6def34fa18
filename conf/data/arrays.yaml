kind: arrays
path: null
test_path: null
test_fraction: 0.2
unlabelled_path: null
time: null  # true, to split by the rows' order
rows: null  # use only so many training rows or subjects
