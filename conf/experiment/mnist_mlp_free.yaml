# @package _global_
defaults:
  - override /data: mnist
  - override /model: mlp
  - override /prior: random

model:
  init: pass_through
prior:
  relative_std: 0.35
  learn_std: layer
posterior:
  epochs: 10
  lr: 40
certificate:
  tuned: the initialisation was designed after an earlier run had been certified
  delta: 0.035
  priors_tried: 288  # the grid in docs/benchmarks.md
  runs_tried: 32
  slack: 0.01
