# @package _global_
defaults:
  - override /data: mnist
  - override /model: scattering
  - override /method: pick_to_learn

model:
  deskew: true
  basis: strokes
  components: 300
  centres: 900
  ridge: 0.1
method:
  rounds: 300
  picks: 3
  order: worst
certificate:
  tuned: the kernel and the order of picks were chosen from trials on these images
  delta: 0.035
  priors_tried: 66560  # the grid in docs/benchmarks.md
