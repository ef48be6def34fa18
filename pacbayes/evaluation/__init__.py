"""The certifier and the measurements. They take nothing from training but means and stds."""
