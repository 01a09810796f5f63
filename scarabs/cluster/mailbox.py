"""Carries a worker's news to the driver, and a request to stop back.

`ray.train.report` would make every worker wait for the controller's next poll.
"""

import pickle
import threading
from typing import Any

import ray

from scarabs.cluster.nodes import on_node

Event = tuple[str, bytes]  # a name and its pickled details, which the mailbox need not understand
POLL_SECONDS = 0.2


@ray.remote(num_cpus=0)
class Mailbox:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.must_stop = False
        self.ending: bytes | None = None
        self.placement_group: Any = None

    def introduce(self, placement_group: Any) -> None:
        self.placement_group = placement_group

    def abort(self) -> None:
        """Ends Ray Train's workers, and gives their resources back."""
        if self.placement_group:
            ray.util.remove_placement_group(self.placement_group)

    def post(self, events: list[Event]) -> bool:
        self.events += events
        return self.must_stop

    def collect(self, must_stop: bool) -> tuple[list[Event], bytes | None]:
        self.must_stop |= must_stop
        events, self.events = self.events, []
        return events, self.ending

    def end_with(self, pickled_error: bytes | None) -> bool:
        """Note the first error that no restart can cure, and tell whether there is one."""
        self.ending = self.ending or pickled_error
        return self.ending is not None


def mailbox_here() -> Any:
    """On the driver's node, the only one whose loss ends a run anyway."""
    here = on_node(ray.get_runtime_context().get_node_id())
    return Mailbox.options(scheduling_strategy=here).remote()  # type: ignore[attr-defined]


class MailboxChannel:
    """A worker's end. A thread does the talking, so that no step waits for it."""

    def __init__(self, mailbox: Any, is_first: bool) -> None:
        self._mailbox, self._events, self._must_stop = mailbox, list[Event](), False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._talk if is_first else None, daemon=True)
        self._thread.start()

    def send(self, event: str, **details: Any) -> None:
        self._events.append((event, pickle.dumps(details)))

    def stop_requested(self) -> bool:
        return self._must_stop

    def _talk(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closed.wait(POLL_SECONDS)
            events = [self._events.pop(0) for _ in range(len(self._events))]
            try:
                self._must_stop = ray.get(self._mailbox.post.remote(events))
            except ray.exceptions.RayError:  # the driver is gone
                self._must_stop = True
                return

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
