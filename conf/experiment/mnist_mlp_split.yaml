# @package _global_
defaults:
  - override /data: mnist
  - override /model: mlp
  - override /prior: split

prior:
  fraction: 0.5
  epochs: 60
  lr: 2e-3
  batch_size: 250
augment:
  rotate: 12
  scale: 0.12
  shear: 0.15
  shift: 2
  warp: 1.1
posterior:
  epochs: 4
certificate:
  delta: 0.035
  slack: 0.02
