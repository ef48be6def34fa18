# @package _global_
defaults:
  - override /prior: random

method:
  name: pick_to_learn
  rounds: 40
  picks: null  # a sixth of those so far
  order: random  # or worst
  steps: 100
  batch_size: 64
  lr: null
  weight_decay: 0.05
  label_smoothing: 0.1
  learner: null
