"""Replays: simulated devices, an in-memory broker and a virtual clock."""
