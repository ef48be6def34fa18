# @package _global_
defaults:
  - override /data: mnist
  - override /model: scattering
  - override /prior: random

model:
  deskew: true
  basis: strokes
  components: 100
  whitening: 0.25
posterior:
  epochs: 25
  lr: 50
certificate:
  delta: 0.035
  priors_tried: 4160  # the grid of features in docs/benchmarks.md
  runs_tried: 4
  slack: 0.003
