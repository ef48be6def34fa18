kind: cnn
gaussian: null
standardize: true
channels: [24, 48, 48, 64]
width: 128
dropout: 0
