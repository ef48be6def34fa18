# @package _global_
defaults:
  - override /data: mnist
  - override /model: mlp
  - override /prior: random

model:
  init: truncated_normal
prior:
  std: 0.03
  keep_head: true
objective: quadratic
posterior:
  least_probability: 1e-5
  kl_weight: 0.1  # this, and not 1, gives the published figures: see docs/papers.md
  sampling: per_batch
  basis: weights
  complexity_floor: 0
  epochs: 20
  lr: 5.56  # 0.005 on the weights themselves, divided by the prior's variance
  momentum: 0.95
  scheduler:
    _target_: torch.optim.lr_scheduler.ConstantLR
    factor: 1
certificate:
  tuned: posterior.kl_weight was lowered after a run with the authors' default
  delta: 0.035
  priors_tried: 10  # an allowance for the search in which the paper chose its std
  runs_tried: 4
  slack: 0.01
  also:
    name: cross_entropy
    least_probability: 1e-5
