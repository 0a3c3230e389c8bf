"""The publish/subscribe system of the Clusterken paper, on the public API alone.

A role is the reference that one holds: each public method of an object is open to its holder.
"""

from anabranch.pubsub.admin import Admin
from anabranch.pubsub.subscribers import Batcher, SubscriberAgent
from anabranch.pubsub.topics import EventReceiver, Subscription, Topic

__all__ = ["Admin", "Batcher", "EventReceiver", "SubscriberAgent", "Subscription", "Topic"]
