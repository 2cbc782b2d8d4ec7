"""Finding a pass's schedule: the rules, the space that they span, the model that ranks it, and what tuning found."""
