"""Each of the library's statuses as an exception."""


class Error(Exception):
    """Anything that tpcc refuses or cannot do."""


class DivergedError(Error, ArithmeticError):
    """A result was not finite, and no weight changed."""


class BadInputError(Error, ValueError):
    """A bad model, data or argument."""


class MachineError(Error, RuntimeError):
    """No compiler or GPU, too little memory or disk, or a lost rank."""


class UnsupportedError(BadInputError):
    """A model uses what tpcc cannot express."""


class MismatchError(UnsupportedError):
    """An exported model does not give its original's results."""
