"""Records a device's energy profile."""
