kind: mlp
gaussian: null
standardize: true
width: 600
depth: 3
dropout: 0
