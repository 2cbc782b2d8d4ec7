"""Planning `grouped_matmul`: products are sorted into kinds, given tiles, dealt to blocks, and written in tables."""
