"""What a fit selected, its warnings, and its summary."""
