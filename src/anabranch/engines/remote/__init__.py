"""What the engines that run on another system share."""
