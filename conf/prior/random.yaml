kind: random
fraction: null
relative_std: 0.5
std: null
statement: null
