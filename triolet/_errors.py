"""Every error that Triolet raises on purpose."""


class TrioletError(Exception):
    """The base of Triolet's errors.

    Attributes:
        reason: A short, stable name for the cause, as it stands in logs and metrics.
    """

    reason = "error"


class StartupError(TrioletError):
    """The runtime can't open: a bad setting, an unusable checkpoint or too little memory."""

    reason = "startup"


class InvalidRequestError(TrioletError, ValueError):
    """The request is wrong, and would be wrong at any time.

    Attributes:
        param: The argument at fault, where there is one.
    """

    reason = "invalid_request"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class RequestTooLargeError(InvalidRequestError):
    """The prompt fits neither now nor later: it exceeds the model's context or the KV pool."""

    reason = "context_length_exceeded"


class OverloadedError(TrioletError):
    """There is no room for the request now. The same request may succeed later."""

    reason = "overloaded"


class RuntimeClosedError(TrioletError):
    """The runtime is draining or has closed."""

    reason = "shutdown"


class DeadlineError(TrioletError, TimeoutError):
    """The request's timeout passed before its reply was complete."""

    reason = "deadline"


class StalledError(TrioletError):
    """The reader took nothing for the whole stall timeout."""

    reason = "stalled"


class GenerationError(TrioletError):
    """The model failed while it was computing this request."""

    reason = "model_error"


class ConversationBusyError(TrioletError):
    """A conversation was sent a message while its previous turn was still open."""

    reason = "conversation_busy"


class ParseError(TrioletError, ValueError):
    """A reply or a tool call is not a value of the type that was asked for."""

    reason = "parse_error"
