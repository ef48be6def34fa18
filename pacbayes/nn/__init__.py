"""Gaussian weights, and the conversion of plain networks to them."""
