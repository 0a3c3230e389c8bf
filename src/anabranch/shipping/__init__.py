"""Get the user's functions and classes to the processes that run them."""
