"""What a job's workers count, and the status that is made from it."""
