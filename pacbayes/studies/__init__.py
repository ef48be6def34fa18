"""Experiments on distributions whose risk is known."""
