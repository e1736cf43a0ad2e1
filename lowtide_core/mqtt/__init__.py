"""Runs a state machine on a real broker, through paho."""
