"""Run the stages of a batch job from the client."""
