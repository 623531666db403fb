"""For nurseries that are hidden inside a context manager."""

import trio


class unwrap_lone_exception:
    """Take a nursery's only exception out of its group, so that a plain ``except`` matches.

    A class, because `contextlib`'s frames would tie the exception to its group in a cycle.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, group: BaseException | None, traceback: object) -> None:
        if not isinstance(group, BaseExceptionGroup):
            return
        errors = [each for each in group.exceptions if not isinstance(each, trio.Cancelled)]
        if len(errors) > 1:
            return
        forget_frames(*group.exceptions)
        error = (errors or group.exceptions)[0]
        context = error.__context__
        try:
            raise error
        finally:
            error.__context__ = context  # Raising it here made the group its context.
            del error, errors, context, group, traceback


def forget_frames(*errors: BaseException | None) -> None:
    """From Python 3.12 on, a cancellation that ends in a generator is in a cycle with its frame."""
    for error in errors:
        if isinstance(error, trio.Cancelled):
            error.__traceback__ = None
