"""What other methods say about a run's bound rows: classical bounds, and estimates."""
