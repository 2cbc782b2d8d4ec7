"""Sparse times sparse. Sizes are known only as the work goes on, so the host launches, reads them, and goes on."""
