"""Topics, messages and their encoding. docs/reference/protocol.md describes the conversation."""
