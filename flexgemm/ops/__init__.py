"""Calls as a framework's own operations, which it can differentiate, compile, batch and shard.

Each module has `call` and `call_group`, and takes over from those of `calling` when `Framework.operation` names it.
If its arrays can have keys, it also has `shortcut`, which may give a faster function for later calls with that key.
"""
