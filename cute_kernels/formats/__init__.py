"""One file for each quantized format. Importing these does not import the DSL."""
