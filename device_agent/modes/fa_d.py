"""Federated averaging with deep sleep, on a device. It differs from `fa` only in the tasks that it is given."""

from device_agent.modes.fa import AveragingDevice

MODE = AveragingDevice
