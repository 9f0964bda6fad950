# Not a ValueError: vLLM builds its configs inside pydantic, which would rewrap one and bury the message.
class CheckpointError(Exception):
    """A checkpoint cannot be loaded. The message names the cause."""


class UnsupportedError(Exception):
    """A host was asked for something that ATOM does not do. Not a ValueError, which hosts' validators would rewrap."""


class UnavailableError(RuntimeError):
    """A back end does not take this device or dtype, or cannot start here."""
