"""One file per family: config and wiring."""
