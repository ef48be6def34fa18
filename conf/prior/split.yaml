kind: split
fraction: null  # 0.5, or 0.6 of a table that gives no test rows
relative_std: 0.02
std: null
learn_std: null  # or network, layer
family: gaussian  # or laplace
epochs: null
epoch_rows: null
lr: null
batch_size: null
weight_decay: 0.05
label_smoothing: null
validation_fraction: null
statement: null
optimizer: null
scheduler: null
callbacks: {}
learner: null
