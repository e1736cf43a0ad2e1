"""A broker's table of who subscribes to what."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass
class Subscriptions(Generic[T]):
    """Subscribers by topic filter, and filters by subscriber. Neither keeps an empty entry."""

    subscribers: dict[str, dict[T, int]] = field(default_factory=dict)  # each with its QoS, in order of subscribing
    filters: dict[T, set[str]] = field(default_factory=dict)

    def add(self, subscriber: T, topic_filter: str, qos: int = 1) -> None:
        self.subscribers.setdefault(topic_filter, {})[subscriber] = qos
        self.filters.setdefault(subscriber, set()).add(topic_filter)

    def remove(self, subscriber: T, topic_filter: str) -> None:
        if topic_filter in self.filters.get(subscriber, ()):
            self.filters[subscriber].remove(topic_filter)
            del self.subscribers[topic_filter][subscriber]
            if not self.filters[subscriber]:
                del self.filters[subscriber]
            if not self.subscribers[topic_filter]:
                del self.subscribers[topic_filter]
