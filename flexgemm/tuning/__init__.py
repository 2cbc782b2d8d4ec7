"""What is learnt by running things: a GPU's rates, and the fastest schedule for a call. Neither runs unless asked."""
