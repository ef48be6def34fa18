kind: boltzmann
rows: 2000
test_rows: 2000
margin: boltzmann  # or tsybakov, massart
beta: 1
gamma: null
exponent: 1
gap: 0.05
noise_dimensions: 0
