"""The step on a CPU, for every host and `Runner`: from what a scheduler has decided to each request's new tokens."""
