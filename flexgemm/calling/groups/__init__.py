"""The path of a `grouped_matmul`: read its lists, sort the products into kinds, and launch."""
