"""The id by which a request is known in the log and in its response."""

import re
import secrets


def request_id(offered: object) -> str:
    """The caller's own id, unless it could break a log line or a header."""
    if isinstance(offered, str) and re.fullmatch(r"[\w.:-]{1,128}", offered, re.ASCII):
        return offered
    return secrets.token_hex(12)
