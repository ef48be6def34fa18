# @package _global_
defaults:
  - override /data: fashion_mnist
  - override /model: scattering
  - override /prior: random

model:
  deskew: false
  basis: silhouettes
  components: 300
  whitening: 0.25
posterior:
  epochs: 25
  lr: 50
certificate:
  delta: 0.035
  priors_tried: 4160  # the grid of features in docs/benchmarks.md
  runs_tried: 4
  slack: 0.003
