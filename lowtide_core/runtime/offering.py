from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from lowtide_core.limits import MAX_PACKET_BYTES
from lowtide_core.protocol import topics, wire
from lowtide_core.protocol.messages import Chunk, ChunkRequest
from lowtide_core.runtime.events import Notice, Publish
from lowtide_core.runtime.fetching import WINDOW
from lowtide_core.runtime.payload import Payload, chunk_count
from lowtide_core.runtime.port import Port, TrafficKind

_SUSPICIOUS_SENDS = 4  # of one chunk. A sound broker loses one only when a connection breaks
_KEEPS_LOSING = (
    "{} keeps missing packets of {:,} bytes. Unless its connection keeps breaking, the broker drops packets that "
    "large: raise its limit to {:,} (message_size_limit, in Mosquitto)."
)


@dataclass(slots=True)
class _Offer:
    payload: Payload
    on_sent: Callable[[], None] | None
    sent: Counter[int] = field(default_factory=Counter)  # how often, by chunk

    def note(self, index: int) -> TrafficKind:
        kind: TrafficKind = "repair" if index in self.sent else "payload"
        self.sent[index] += 1
        return kind


@dataclass(slots=True)
class _SharedDownload:
    """Receivers of one payload. A chunk is published once, when all of them have room for it."""

    payload: Payload
    wanted: dict[str, set[int]]
    votes: Counter[int] = field(default_factory=Counter)


class Offers:
    """The sending half of a transfer. It sends only what is asked for, which is the flow control."""

    def __init__(self, port: Port) -> None:
        self._port = port
        self._offers: dict[tuple[str, bytes], _Offer] = {}
        self._download: _SharedDownload | None = None
        self._warned = False

    def offer(self, receiver: str, payload: Payload, on_sent: Callable[[], None] | None = None) -> None:
        """Lets `receiver` fetch the payload. `on_sent` runs just before its last chunk first goes out."""
        self._offers[receiver, payload.ref.digest] = _Offer(payload, on_sent)

    def share(self, receivers: Iterable[str], payload: Payload) -> None:
        """Serves these receivers, to whom the payload is on offer, together."""
        self._download = _SharedDownload(payload, {receiver: set() for receiver in receivers})

    def is_shared(self, receiver: str) -> bool:
        return self._download is not None and receiver in self._download.wanted

    def withdraw(self, receiver: str, payload: Payload) -> None:
        if self._download is not None and self._download.payload is payload:
            self.unshare(receiver)
        self._offers.pop((receiver, payload.ref.digest), None)

    def unshare(self, receiver: str) -> None:
        """The others no longer wait for this receiver."""
        download = self._download
        if download is not None and receiver in download.wanted:
            download.votes.subtract(download.wanted.pop(receiver))
            if download.wanted:
                self._publish_agreed(download)
            else:
                self._download = None

    def on_chunk_request(self, receiver: str, request: ChunkRequest) -> None:
        offer = self._offers.get((receiver, request.digest))
        if offer is None or not self._port.online:
            return
        count = chunk_count(offer.payload.ref.size)
        indices = [index for index in request.chunks[:WINDOW] if 0 <= index < count]
        download = self._download
        if download is not None and receiver in download.wanted and download.payload is offer.payload:
            if request.shared:
                fresh = set(indices) - download.wanted[receiver] - offer.sent.keys()
                download.wanted[receiver] |= fresh
                download.votes.update(fresh)
                self._publish_agreed(download)
                return
            self.unshare(receiver)
        if not request.chunks:
            self._port.send(receiver, Chunk(request.digest, -1, request.sequence), kind="repair")
        headers = {index: Chunk(request.digest, index, request.sequence) for index in indices}
        chunks = [self._port.address(receiver, headers[i], offer.payload.chunk(i), offer.note(i)) for i in indices]
        if offer.on_sent is not None and len(offer.sent) == count:
            on_sent, offer.on_sent = offer.on_sent, None
            on_sent()
        self._port.actions += chunks
        if not self._warned and any(offer.sent[index] == _SUSPICIOUS_SENDS for index in indices):
            self._warned, size = True, max(len(chunk.packet) for chunk in chunks)
            self._port.emit(Notice(_KEEPS_LOSING.format(receiver, size, MAX_PACKET_BYTES)))

    def _publish_agreed(self, download: _SharedDownload) -> None:
        digest = download.payload.ref.digest
        agreed = sorted(index for index, votes in download.votes.items() if votes == len(download.wanted))
        for index in agreed if self._port.online else ():
            del download.votes[index]
            packet = wire.encode(Chunk(digest, index), download.payload.chunk(index))
            self._port.emit(publish := Publish(topics.shared_payload(digest), packet))
            size = self._port.link_bytes(publish)
            for receiver, wanted in download.wanted.items():
                wanted.discard(index)
                self._port.count_bytes(receiver, self._offers[receiver, digest].note(index), size)
