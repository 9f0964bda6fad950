"""What every plugin needs, whichever its host."""
