"""Child processes, and the supervision of users' code in them."""
