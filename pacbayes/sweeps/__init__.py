"""Sweeps: counting what a search must pay for, and its folder."""
