kind: custom
gaussian: null
factory: null
args: {}
weights: null
