"""The device's end of a pairing."""

import contextlib
import hashlib
import http.client
import secrets
import ssl
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path

import platformdirs

from device_agent.config.join_file import MAX_JOIN_FILE_BYTES, JoinFile, parse_join_file, read_join_file, write_secret
from device_agent.pairing import protocol
from device_agent.pairing.codes import parse_code
from device_agent.pairing.protocol import Address, is_proof, pairing_key, proof
from lowtide_core.errors import Failed, Refused, require
from lowtide_core.files import write_atomically
from lowtide_core.locks import locked
from lowtide_core.settings import parse_toml

_PATIENCE_S = 30.0
_NEW_CODE = "`lowtide pair` on the server gives a new one."
_REFUSALS: dict[int, str] = {
    HTTPStatus.FORBIDDEN: "does not know this code. It is mistyped, replaced or another testbed's, or another machine "
    f"is posing as the server. {_NEW_CODE}",
    HTTPStatus.CONFLICT: f"says that this code has been used. {_NEW_CODE} "
    "If someone else used it, first void what they got with `lowtide enroll --replace`.",
    HTTPStatus.GONE: f"says that this code has expired. {_NEW_CODE}",
    HTTPStatus.TOO_MANY_REQUESTS: "has had too many wrong codes from this address. Try again in a minute.",
}


def join(address: Address, typed_code: str, out: Path | None) -> tuple[JoinFile, Path]:
    """Fetches the join file, and writes it to `out`, by default NAME.join.

    The first request with a code binds it to a random claim. That is kept on disk until the join file is written, so
    this device can repeat a join that broke, and no other can.
    """
    code, claims = parse_code(typed_code), platformdirs.user_state_path("lowtide") / "pairing"
    require(out is None or not out.is_dir(), f"{out} is a folder. Give --out a file's name.")
    try:
        claims.mkdir(parents=True, exist_ok=True, mode=0o700)
        with locked(claims / "lock", "Another join is under way here. Try again.", patience_s=_PATIENCE_S):
            with _connected(address) as (line, certificate):
                key = pairing_key(code, certificate)
                claim_file = claims / hashlib.sha256(key).hexdigest()[:16]
                content = _fetch(address, line, key, _claim(claim_file))
            joined = parse_join_file(parse_toml(content.decode()), Path("the server's join file"))
            out = out or Path(f"{joined.name}.join")
            require(_may_replace(out, joined), f"{out} exists, and is not {joined.name}'s in this testbed. Give --out.")
            write_secret(out, content)
            claim_file.unlink()
    except OSError as error:
        cure = "Mend that, and give the same command again."
        raise Refused(f"{error.filename} cannot be written: {error.strerror}. {cure}") from error
    return joined, out


def _claim(path: Path) -> str:
    if not path.exists():
        write_atomically(path, secrets.token_hex(16).encode(), durable=True, mode=0o600)
    return path.read_text()


def _may_replace(path: Path, new: JoinFile) -> bool:
    with contextlib.suppress(Refused):
        return not path.exists() or not path.stat().st_size or read_join_file(path).default_home() == new.default_home()
    return False


@contextlib.contextmanager
def _connected(address: Address) -> Iterator[tuple[http.client.HTTPSConnection, bytes]]:
    """A connection to whoever is at the address, and the certificate that it has shown to be its own."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # the proofs authenticate the certificate
    try:
        with contextlib.closing(http.client.HTTPSConnection(*address, timeout=_PATIENCE_S, context=context)) as line:
            line.connect()
            line.auto_open = 0  # another connection could have another certificate
            yield line, line.sock.getpeercert(binary_form=True) or b""
    except (OSError, UnicodeError, http.client.HTTPException) as error:
        cause = getattr(error, "strerror", None) or "no whole answer came"  # never a stranger's own text
        cure = "Check that `lowtide serve` runs there, and that this is the port for pairing, not the broker's. "
        cure += "Then give the same command again."
        raise Failed(f"Cannot pair with {address}: {cause}. {cure}") from error


def _fetch(address: Address, line: http.client.HTTPSConnection, key: bytes, claim: str) -> bytes:
    headers = {protocol.CLAIM_HEADER: claim, protocol.PROOF_HEADER: proof(key, "device", claim)}
    line.request("POST", protocol.JOIN_PATH, headers=headers)
    with line.getresponse() as answer:
        require(answer.status not in _REFUSALS, f"The server at {address} {_REFUSALS.get(answer.status)}")
        if answer.status != HTTPStatus.OK or not 0 < (answer.length or 0) <= MAX_JOIN_FILE_BYTES:
            raise http.client.HTTPException
        content = answer.read()
    if not is_proof(answer.getheader(protocol.PROOF_HEADER, ""), proof(key, "server", claim, content)):
        raise Failed(f"The machine at {address} does not know the code, so it is not the testbed. Nothing was saved.")
    return content
