"""The agent's state machine, its stored state, and the process that hosts it."""
