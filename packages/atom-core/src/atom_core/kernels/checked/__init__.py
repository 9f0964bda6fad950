"""Runs each op on the fastest back end that takes it and, on this device, agrees with the reference."""
