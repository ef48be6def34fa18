name: class_error
positive: null  # with two classes, the one that must not be missed
max_miss: null
min_precision: null
