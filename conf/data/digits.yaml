kind: digits
test_fraction: 0.2
unlabelled_path: null
rows: null  # use only so many training rows or subjects
