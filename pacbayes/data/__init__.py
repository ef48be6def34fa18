"""Rows, the split, and the readers of data sets and files."""
