# @package _global_
defaults:
  - override /data: mnist
  - override /model: mlp
  - override /prior: random

prior:
  relative_std: 0.35
posterior:
  epochs: 15
certificate:
  delta: 0.035
  priors_tried: 4  # prior.relative_std in 0.35, 0.5, 0.7, 1
  slack: 0.005
