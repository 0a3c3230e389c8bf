"""Run the production protocol in one thread, under a fake clock and seeded faults."""
