name: coverage
max_miss: null  # the largest share of labels that a set or an interval may miss
interval: null  # by default, true for a continuous label
