# @package _global_
defaults:
  - override /data: cifar10
  - override /model: scattering
  - override /prior: random

model:
  deskew: false
  basis: scenes
  components: 300
  whitening: 0.5
posterior:
  epochs: 25
  lr: 50
certificate:
  tuned: the features were picked from eleven trials on these images
  delta: 0.035
  priors_tried: 512  # the grid of features in docs/images.md
  runs_tried: 4
  slack: 0.003
