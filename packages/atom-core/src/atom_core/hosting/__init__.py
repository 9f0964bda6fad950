"""What every adapter needs, whichever its host."""
