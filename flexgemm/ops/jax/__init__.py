"""JAX. A call is a jitted function, whose custom call comes back to Python to launch.

entry -> operation (gradients, `vmap`) -> custom_call -> XLA -> ffi -> launching
"""
