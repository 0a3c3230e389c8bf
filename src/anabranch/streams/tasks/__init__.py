"""What runs on a worker. A task is an inlet, a fused loop and an outlet."""
