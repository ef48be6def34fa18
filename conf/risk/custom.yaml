name: custom
loss: null  # module.function: from a batch's outputs and targets to one value a row
ceiling: null  # its largest value
surrogate: null  # what to train on, if the loss has no gradient
zero_one: false
numeric: null  # whether a table's labels are numbers or classes
