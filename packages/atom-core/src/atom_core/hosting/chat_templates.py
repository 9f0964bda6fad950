"""Bounds the time and the memory of a chat template, which is a program that comes with a checkpoint.

transformers and both hosts render templates in Jinja's sandbox, which has no such bounds. So each sandbox gets them.
"""

import functools
import sys
import time
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any, TypeVar

import psutil
from jinja2 import Template, TemplateError, nodes, runtime, sandbox
from jinja2.compiler import CodeGenerator, Frame

from atom_core.hosting import template_sizes
from atom_core.hosting.patching import Patch
from atom_core.hosting.template_sizes import size_after, size_of

_SOURCE_CHARACTERS = 200_000
_SECONDS = 2.0
_REQUEST_CHARACTERS_PER_SECOND = 200_000
_MESSAGE_PAIRS_PER_SECOND = 20_000
_MOST_SECONDS = 30.0
_CHARACTERS = 1_000_000
_CHARACTERS_PER_REQUEST_CHARACTER = 16
_BYTES = 256 << 20
_BYTES_PER_REQUEST_CHARACTER = 64
_SECONDS_BETWEEN_CHECKS = 0.01

# These run no loop of their own without bound, and tracing their lines would slow every chat.
_UNTRACED = {__file__, template_sizes.__file__, runtime.__file__, sandbox.__file__}

_T = TypeVar("_T")


class _Exceeded(BaseException):
    """Not an Exception, which Jinja would swallow in places."""


def _stopped(cause: str) -> TemplateError:
    """Hosts answer this error with a 400."""
    return TemplateError(
        f"ATOM stopped the chat template, because it {cause}. Give the host a sound one with --chat-template, "
        "or use none: send a completion request, or pass --raw to `atom generate`."
    )


class _Budget:
    """What one rendering may use. It grows with the request."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._known_sizes: dict[int, int] = {}
        self._measured: list[object] = []
        """Keeps those values alive, so that their ids stay theirs."""
        messages = given if isinstance(given := variables.get("messages"), list) else []
        for message in messages:
            self._remember(message, size_of(message))
        request_size = size_of(variables, known=self._known_sizes)
        # Released templates look through all the messages for each one.
        scanning = len(messages) ** 2 / _MESSAGE_PAIRS_PER_SECOND
        self._seconds = min(_SECONDS + request_size / _REQUEST_CHARACTERS_PER_SECOND + scanning, _MOST_SECONDS)
        self._characters = _CHARACTERS + _CHARACTERS_PER_REQUEST_CHARACTER * request_size
        self._bytes = _BYTES + _BYTES_PER_REQUEST_CHARACTER * request_size
        self._start = time.thread_time()
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        self._resident_before: int | None = None
        self._excess: str | None = None

    def run(self, work: Callable[[], _T]) -> _T:
        """A trace function is the one way to stop a loop in any thread."""
        token = _budget.set(self)
        earlier = sys.gettrace()
        try:
            sys.settrace(self._trace)
            try:
                return work()
            finally:
                sys.settrace(earlier)
        except _Exceeded as exceeded:
            raise _stopped(str(exceeded)) from None
        except RecursionError:
            raise _stopped("calls itself without end") from None
        finally:
            _budget.reset(token)

    def admit(self, size: float) -> None:
        """Also raises again what the trace function has, which Python drops if a generator was just closing."""
        if size > self._characters:
            self._excess = f"builds a value of over {self._characters} characters"
        if self._excess:
            raise _Exceeded(self._excess)

    def checked(self, value: Any) -> Any:
        self.admit(size := size_of(value, self._characters, self._known_sizes))
        self._remember(value, size)
        return value

    def _remember(self, value: object, size: int) -> None:
        """Templates gather messages in ever longer lists, each of which would be measured to its last string."""
        if isinstance(value, dict) and id(value) not in self._known_sizes:
            self._known_sizes[id(value)] = size
            self._measured.append(value)

    def counted(self, pieces: Iterable[str]) -> Iterator[str]:
        """The pieces of one text."""
        total = 0
        for piece in pieces:
            total += len(piece)
            self.admit(total)
            yield piece

    def _trace(self, frame: FrameType, event: str, argument: object) -> Any:
        if time.monotonic() > self._next_check:
            self._check_usage()
        return None if frame.f_code.co_filename in _UNTRACED else self._trace

    def _check_usage(self) -> None:
        if time.thread_time() - self._start > self._seconds:
            self._excess = f"ran for over {self._seconds:.0f} seconds"
        resident = psutil.Process().memory_info().rss
        self._resident_before = self._resident_before or resident
        if resident - self._resident_before > self._bytes:
            self._excess = f"took over {self._bytes >> 20} MiB of memory"
        self.admit(0)
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS


_budget: ContextVar[_Budget] = ContextVar("budget")
"""Unset while a template is compiled. Jinja then fails to fold a constant, and leaves it to the rendering."""


class _BoundedTemplate(Template):
    def render(self, *args: Any, **kwargs: Any) -> str:
        variables = dict(*args, **kwargs)
        return _Budget(variables).run(functools.partial(super().render, variables))

    def generate(self, *args: Any, **kwargs: Any) -> Iterator[str]:
        variables = dict(*args, **kwargs)
        budget = _Budget(variables)
        pieces = budget.counted(super().generate(variables))
        while (piece := budget.run(lambda: next(pieces, None))) is not None:
            yield piece


class _CheckingGenerator(CodeGenerator):
    """Checks the values that a template builds without asking its sandbox."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        is_literal = isinstance(node, nodes.List | nodes.Dict) or (isinstance(node, nodes.Tuple) and node.ctx == "load")
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        if is_literal or is_slice:
            self.write("environment.checked(" if is_literal else "environment.noted(")
            super().visit(node, *args, **kwargs)
            self.write(")")
        else:
            super().visit(node, *args, **kwargs)

    def visit_Concat(self, node: nodes.Concat, frame: Frame) -> None:
        self.write("environment.concat(map(str, (")
        for operand in node.nodes:
            self.visit(operand, frame)
            self.write(", ")
        self.write(")))")


def _run_step(name: str, subject: object, arguments: list[Any], step: Callable[[], Any]) -> Any:
    budget = _budget.get()
    budget.admit(size_after(name, subject, arguments))
    return budget.checked(step())


def _listed(name: str, values: Iterable[Any]) -> list[Any]:
    """The size of a join or a sum cannot be told from an iterator."""
    if name not in ("join", "sum"):
        return list(values)
    return [_budget.get().checked(list(one)) if isinstance(one, Iterator) else one for one in values]


class _BoundedFilters(UserDict[str, Callable[..., Any]]):
    """Also bounds the filters that are added later, as transformers adds its `tojson`."""

    def __setitem__(self, name: str, function: Callable[..., Any]) -> None:
        first = int(hasattr(function, "jinja_pass_arg"))  # which is the context or the environment
        rule = "%" if name == "format" else name

        @functools.wraps(function)
        def bounded(*args: Any, **kwargs: Any) -> Any:
            given = _listed(name, args)
            operands = [*given[first:], *kwargs.values()]
            return _run_step(rule, operands[0], operands[1:], lambda: function(*given, **kwargs))

        super().__setitem__(name, bounded)


class _BoundedSandbox(sandbox.SandboxedEnvironment):
    template_class = _BoundedTemplate
    code_generator_class = _CheckingGenerator
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def preprocess(self, source: str, name: str | None = None, filename: str | None = None) -> str:
        if len(source) > _SOURCE_CHARACTERS:
            raise _stopped(f"has over {_SOURCE_CHARACTERS} characters")
        return super().preprocess(source, name, filename)

    def checked(self, value: Any) -> Any:
        return _budget.get().checked(value)

    def noted(self, value: Any) -> Any:
        """A slice is no larger than its source. The call alone lets the trace function see the memory that it took."""
        return value

    def concat(self, pieces: Iterable[str]) -> str:
        return "".join(_budget.get().counted(pieces))

    def call_binop(self, context: runtime.Context, operator: str, left: Any, right: Any) -> Any:
        return _run_step(operator, left, [right], functools.partial(super().call_binop, context, operator, left, right))

    def call(self, context: runtime.Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
        name = getattr(method, "__name__", "")
        given = _listed(name, args)
        step = functools.partial(super().call, context, function, *given, **kwargs)
        # Inside a loop or a block, Jinja passes its variables along under such names.
        arguments = given + [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
        return _run_step(name, getattr(method, "__self__", None), arguments, step)


@functools.cache
def _with_bounds(kind: type) -> type:
    return _BoundedSandbox if kind is sandbox.SandboxedEnvironment else type(kind.__name__, (_BoundedSandbox, kind), {})


def _bound_sandbox(initialize: Callable[..., None], environment: Any, *args: Any, **kwargs: Any) -> None:
    environment.__class__ = _with_bounds(environment.__class__)
    initialize(environment, *args, **kwargs)
    environment.filters = _BoundedFilters(environment.filters)


PATCHES = (
    Patch(
        "jinja2.sandbox:SandboxedEnvironment.__init__",
        _bound_sandbox,
        "stops a chat template that loops or allocates without end",
    ),
)
