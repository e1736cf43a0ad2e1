"""What the coordinator knows of each device, and its messages to them."""
