# @package _global_
defaults:
  - override /data: fashion_mnist
  - override /model: scattering
  - override /method: pick_to_learn

model:
  deskew: false
  basis: silhouettes
  components: 300
  centres: 1600
  ridge: 0.1
method:
  rounds: 400
  picks: 4
certificate:
  tuned: the kernel and the number of picks were chosen from trials on these images
  delta: 0.035
  priors_tried: 66560  # the grid in docs/benchmarks.md
