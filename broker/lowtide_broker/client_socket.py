import asyncio
import math
from typing import Any

from amqtt.adapters import BufferReader, StreamReaderAdapter
from amqtt.errors import MQTTError
from amqtt.mqtt.packet import MQTTFixedHeader, MQTTPacket

from lowtide_core.limits import MAX_PACKET_BYTES

CONNECT_S = 10.0
MAX_CONNECT_BYTES = 4096  # all that a stranger can make the broker hold
MAX_BACKLOG_BYTES = 512 << 20


class ClientSocket:
    """One client's socket at the embedded broker, with limits on size, silence and backlog."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._transport = reader, writer.transport
        self._loop = asyncio.get_running_loop()
        self._limit = MAX_CONNECT_BYTES
        self._heard_at = self._loop.time()
        self._watchdog = self._loop.call_later(CONNECT_S, self.cut)
        self._packet_id = 0

    def admit(self, keepalive_s: int) -> None:
        """From now on the line is cut after one and a half keepalives of silence. amqtt never cuts it."""
        self._limit = MAX_PACKET_BYTES
        self._watchdog.cancel()
        self._watch(1.5 * keepalive_s or math.inf)

    async def read(self) -> tuple[MQTTFixedHeader, BufferReader]:
        """A packet's header, and the rest of it. Its size is checked before it is read."""
        header = await MQTTFixedHeader.from_stream(StreamReaderAdapter(self._reader))
        if header is None or header.remaining_length > self._limit:
            raise MQTTError("the line closed, or a packet is too large")
        parts, missing = [], header.remaining_length
        self._heard_at = self._loop.time()
        while missing:
            if not (part := await self._reader.read(missing)):
                raise MQTTError("the line closed inside a packet")
            self._heard_at = self._loop.time()  # a slow upload is not silence
            parts.append(part)
            missing -= len(part)
        return header, BufferReader(b"".join(parts))

    def next_packet_id(self) -> int:
        self._packet_id = self._packet_id % 0xFFFF + 1
        return self._packet_id

    def send(self, packet: MQTTPacket[Any, Any, Any]) -> None:
        """Never waits, so a client that stops reading holds up nobody; past the limit it is cut."""
        if self._transport.get_write_buffer_size() > MAX_BACKLOG_BYTES:
            self.cut()
        elif not self._transport.is_closing():
            self._transport.write(packet.to_bytes())

    def close(self) -> None:
        """Sends what is waiting first, if the client takes it soon."""
        self._watchdog.cancel()
        self._transport.close()
        self._loop.call_later(1.0, self._transport.abort)

    def cut(self) -> None:
        self._watchdog.cancel()
        self._transport.abort()

    def _watch(self, patience_s: float) -> None:
        if self._loop.time() >= self._heard_at + patience_s:
            self.cut()
        elif patience_s < math.inf:
            self._watchdog = self._loop.call_at(self._heard_at + patience_s, self._watch, patience_s)
