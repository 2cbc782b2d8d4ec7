"""The hardware instructions that the stock kernels use, each as its PTX beside its meaning in NumPy."""
