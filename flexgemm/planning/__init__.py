"""From a call's arguments to a list of launches: pose the problem, choose a schedule, lower it."""
