"""The publish/subscribe system of the Clusterken paper, on the public API alone.

A role is the reference that one holds: each public method of an object is open to its holder.

    admin          creates and removes topics, publishers and subscribers
    topics         numbers and archives events, and passes them to subscribers
    subscribers    batches events, and hands them over by pull or push
"""

from anabranch.pubsub.admin import Admin
from anabranch.pubsub.subscribers import Batcher, SubscriberAgent
from anabranch.pubsub.topics import EventReceiver, Subscription, Topic

__all__ = ["Admin", "Batcher", "EventReceiver", "SubscriberAgent", "Subscription", "Topic"]
