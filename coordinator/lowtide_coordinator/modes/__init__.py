"""The coordinator's side of each mode, one a file or folder. Each provides `MODE`, a subclass of Mode.

The device's side has the same name, in `device_agent.modes`.
"""
