kind: private
fraction: null
relative_std: 1.0
std: null
epsilon: 0.1
statement: null
