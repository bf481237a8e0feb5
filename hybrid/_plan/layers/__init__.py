"""`linear`, `mlp` and `moe`, each as a forward and a backward pass that are planned once."""
