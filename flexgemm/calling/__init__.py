"""The path of a call: key it, find or prepare its plan, and launch."""
