"""When a device may train, and how it sleeps."""
