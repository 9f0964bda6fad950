"""What happens to a request on a CPU: its defaults, its checks, its progress and its cancellation."""
