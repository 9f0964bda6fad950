"""What the suite for both hosts shares."""
