"""What a call is, as plain data: operands, formats, activations, devices and settings."""
