"""References that can be narrowed, handed on and taken back."""
