"""Certificates of a neural network's error on unseen data."""
