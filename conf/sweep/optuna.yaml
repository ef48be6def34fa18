# @package _global_
# Minimises the bound. Add settings on the command line; docs/sweeps.md says what each one costs.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 20
    n_jobs: 1
    params:
      posterior.lr: tag(log, interval(0.1, 100))
