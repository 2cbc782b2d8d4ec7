"""The kernels: two main loops and the packing kernel, and the parts that they are put together from."""
