"""Runs each op on the first back end that takes it and, on this device, agrees with the reference."""
