kind: wandb
project: pacbayes
