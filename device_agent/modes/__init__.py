"""The device's side of each mode, named as the coordinator's. Each provides `MODE`, a subclass of DeviceMode."""
