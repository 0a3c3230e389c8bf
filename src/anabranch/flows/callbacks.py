"""Ask which callbacks an operation has."""


def has(operation: object, callback: str) -> bool:
    return callable(getattr(operation, callback, None))


def is_stateful(operation: object) -> bool:
    return has(operation, "key") or has(operation, "initial")
