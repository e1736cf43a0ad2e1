"""State machines that do no I/O (events and the time go in, actions come out), and their transfers and calls."""
