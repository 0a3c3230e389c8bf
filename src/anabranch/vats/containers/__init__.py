"""Collections for large state: in a vat, a commit saves only the entries that changed."""

from anabranch.vats.containers.dicts import Dict
from anabranch.vats.containers.large.mapping import LargeDict
from anabranch.vats.containers.lists import List
from anabranch.vats.containers.matrix import Matrix
from anabranch.vats.containers.sets import Set

__all__ = ["Dict", "LargeDict", "List", "Matrix", "Set"]
