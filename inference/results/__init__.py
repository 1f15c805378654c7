"""What the backends return."""
