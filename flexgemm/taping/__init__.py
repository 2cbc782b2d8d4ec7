"""A call as data: its functions recorded on tapes, which can be differentiated, batched, and run again at any size."""
