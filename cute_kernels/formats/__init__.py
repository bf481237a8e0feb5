"""What differs between quantized formats."""
