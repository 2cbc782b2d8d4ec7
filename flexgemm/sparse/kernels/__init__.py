"""The kernels of sparse products. Those of `survey` and `coordinates` check a matrix, and the rest rely on that."""
