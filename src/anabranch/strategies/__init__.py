"""The built-in distribution strategies. They have the same hooks and context as a user's own."""

from anabranch.flows.strategy import Local, Single
from anabranch.strategies.adaptive import Adaptive
from anabranch.strategies.choices import DChoices, PartialKey, WChoices
from anabranch.strategies.joins import ContRand, JoinBiclique, JoinMatrix
from anabranch.strategies.keyed import Keyed
from anabranch.strategies.splitting import Shuffle, Splitting
from anabranch.strategies.stateless import RepartitionedOutput

__all__ = [
    "Adaptive",
    "ContRand",
    "DChoices",
    "JoinBiclique",
    "JoinMatrix",
    "Keyed",
    "Local",
    "PartialKey",
    "RepartitionedOutput",
    "Shuffle",
    "Single",
    "Splitting",
    "WChoices",
]
