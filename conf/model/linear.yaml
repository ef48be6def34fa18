kind: linear
gaussian: null
standardize: true
