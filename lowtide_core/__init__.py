"""What the coordinator, the agent and the broker share."""

__version__ = "0.2.0"
PROTOCOL_VERSION = 2
