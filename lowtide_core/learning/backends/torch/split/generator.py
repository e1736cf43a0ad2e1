"""torch's random state as bytes, so that dropout in two halves draws what it would in one model.

The bytes are the position of the GPU's generator, whose seed both sides know, and then the CPU's state.
"""

import struct

import torch

from lowtide_core.protocol.records import Malformed

_GPU_POSITION = struct.Struct("<Q")
_TWISTER = struct.Struct("=8xi4xQ")  # how many words the Mersenne Twister has left, and which is next
_TWISTER_WORDS = 624


def save(device: torch.device, before: bytes = b"") -> bytes:
    """A side without a GPU hands on the position that it was given in `before`."""
    position = before[: _GPU_POSITION.size] or _GPU_POSITION.pack(0)
    if device.type == "cuda":
        position = _GPU_POSITION.pack(_gpu_generator().get_offset())
    return position + torch.get_rng_state().numpy().tobytes()


def restore(device: torch.device, state: bytes) -> None:
    """Raises Malformed."""
    (position,), (left, following) = _GPU_POSITION.unpack_from(state), _TWISTER.unpack_from(state, _GPU_POSITION.size)
    if left + following > _TWISTER_WORDS + 1:  # torch checks each alone, and would read past the words' end
        raise Malformed("the random generator's state is not one that it can be in")
    try:
        torch.set_rng_state(torch.frombuffer(bytearray(state[_GPU_POSITION.size :]), dtype=torch.uint8))
        if device.type == "cuda":
            _gpu_generator().set_offset(position)
    except RuntimeError as error:
        raise Malformed(f"torch does not accept the random generator's state: {error}") from error


def _gpu_generator() -> torch.Generator:
    return torch.cuda.default_generators[torch.cuda.current_device()]
