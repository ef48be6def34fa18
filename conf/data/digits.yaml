kind: digits
test_fraction: 0.2
unlabelled_path: null
