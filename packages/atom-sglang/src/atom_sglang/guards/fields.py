"""The values that ATOM takes in a request. SGLang passes others on to its scheduler, where an error ends the server."""

import itertools
import math
import re
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo

from atom_sglang import errors
from atom_sglang.guards import stop_patterns

# Sums and quotients of values within these bounds stay finite in float32.
_HUGE = 1e30
_TINY = 1e-6
_MOST_SAMPLES = 4096
_LONGEST_PAUSE_SECONDS = 60
# Compiling a schema that is hundreds deep holds a core for minutes.
_DEEPEST_JSON = 128


def _encodable(text: str) -> str:
    text.encode()
    return text


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it must hold no NUL character")
    return text


def _shallow(text: str) -> str:
    brackets = re.findall(r"[\[\]{}]", re.sub(r'"(?:[^"\\]|\\.)*+"?', "", text))
    depths = itertools.accumulate(1 if bracket in "[{" else -1 for bracket in brackets)
    if max(depths, default=0) > _DEEPEST_JSON:
        raise ValueError(f"it may nest at most {_DEEPEST_JSON} deep")
    return text


def _in_vocabulary(token: int, info: ValidationInfo) -> int:
    assert info.context
    if not 0 <= token < info.context["vocab_size"]:
        raise ValueError(f"a token id must lie in the vocabulary, from 0 to {info.context['vocab_size'] - 1}")
    return token


def _usable_bias(bias: float) -> float:
    if not (abs(bias) <= _HUGE or bias == -math.inf):
        raise ValueError(f"a bias must lie between {-_HUGE} and {_HUGE}")
    return bias


def _writable(folder: str) -> str:
    try:
        path = Path(folder).expanduser()
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except (OSError, RuntimeError) as error:
        raise ValueError(f"it must be a folder that the server can write to ({error})") from None
    return folder


def _has_steps(by_stage: bool, info: ValidationInfo) -> bool:
    if by_stage and not info.data.get("num_steps"):
        raise ValueError("it needs num_steps")
    return by_stage


Text = Annotated[str, AfterValidator(_encodable)]
Grammar = Annotated[Text, AfterValidator(_without_nul)]
Schema = Annotated[Grammar, AfterValidator(_shallow)]
Pattern = Annotated[Text, AfterValidator(stop_patterns.checked)]
Folder = Annotated[Text, AfterValidator(_writable)]
FileNamePart = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:+=@ -]{0,100}$")]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
PositiveCount = Annotated[int, Field(ge=1, lt=2**31)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Token = Annotated[int, AfterValidator(_in_vocabulary)]
# Keys stay text, as SGLang declares them.
TokenKey = Annotated[Token, AfterValidator(str)]
Bias = Annotated[float, AfterValidator(_usable_bias)]


class Sampling(BaseModel):
    """All sampling parameters. None means SGLang's default. SGLang checks the ranges that are not given here."""

    model_config = ConfigDict(extra="forbid")

    max_new_tokens: Count | None = None
    min_new_tokens: Count | None = None
    use_remaining_context: bool | None = None
    n: Annotated[int, Field(ge=1, le=_MOST_SAMPLES)] = 1
    temperature: Annotated[float, Field(ge=0, le=_HUGE)] | None = None
    top_p: Finite | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Finite | None = None
    sampling_seed: Int64 | None = None
    frequency_penalty: Finite | None = None
    presence_penalty: Finite | None = None
    repetition_penalty: Annotated[float, Field(ge=_TINY)] | None = None
    logit_bias: dict[TokenKey, Bias] | None = None
    stop: Text | list[Text] | None = None
    stop_regex: Pattern | list[Pattern] | None = None
    stop_token_ids: list[Token | None] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    json_schema: Schema | None = None
    regex: Grammar | None = None
    ebnf: Grammar | None = None
    ebnf_full_assistant: bool | None = None
    structural_tag: Schema | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    stream_interval: PositiveCount | None = None
    custom_params: dict[Text, Any] | None = None
    # These two are refused, unless they ask for nothing.
    beam_width: int | None = None
    watermark: Any = None


class Session(BaseModel):
    """Where in a session a prompt goes on."""

    model_config = ConfigDict(extra="forbid")

    id: Text | None = None
    rid: Text | None = None
    offset: Int64 | None = None
    replace: bool | None = None
    drop_previous_output: bool | None = None
    share_history: bool | None = None


class Input(BaseModel):
    """The fields that reach the scheduler with every kind of prompt."""

    rid: Annotated[Text, Field(min_length=1)]
    priority: Int64 | None
    received_time: Finite | None
    routing_key: Text | None


class PooledInput(Input):
    """Those of one text to embed or classify."""

    dimensions: PositiveCount | None
    encoding_format: Text | None = None  # not in every release


class Prompt(Input):
    """Those of one prompt to continue."""

    return_logprob: bool | None
    logprob_start_len: Annotated[int, Field(ge=-1, lt=2**31)] | None
    top_logprobs_num: Count | None
    token_ids_logprob: list[Token] | None
    return_hidden_states: bool | Literal["last"]
    stream: bool | None
    require_reasoning: bool | None
    max_thinking_tokens: Count | None
    routed_dp_rank: Count | None
    session_id: Text | None
    session_params: Annotated[Session, AfterValidator(lambda session: session.model_dump(exclude_unset=True))] | None
    extra_key: Text | None
    cache_salt: Text | None
    custom_logit_processor: Text | None
    custom_labels: dict[Text, Text] | None


class Handover(BaseModel):
    """Those by which a router pairs a prefill server with a decode server."""

    bootstrap_host: Annotated[Text, Field(pattern=r"^[\w.:\[\]-]+$")]
    bootstrap_port: Annotated[int, Field(gt=0, lt=2**16)] | None
    bootstrap_room: Annotated[int, Field(gt=0, lt=2**63)]


class Profile(BaseModel):
    """The scheduler acts on these between steps, long after it has answered."""

    output_dir: Folder | None
    start_step: Count | None
    num_steps: Count | None
    profile_by_stage: Annotated[bool, AfterValidator(_has_steps)]
    profile_id: FileNamePart | None
    profile_prefix: FileNamePart | None
    activities: list[Literal["CPU", "GPU"]] | None


class Logging(BaseModel):
    """The settings of /configure_logging."""

    log_requests_level: Literal[0, 1, 2, 3] | None
    log_requests_format: Literal["text", "json"] | None
    log_level: Annotated[str, Field(pattern="^(?i:debug|info|warn|warning|error|critical)$")] | None
    dump_requests_folder: Literal[""] | Folder | None
    dump_requests_threshold: PositiveCount | None
    crash_dump_folder: Literal[""] | Folder | None


class SlowDown(BaseModel):
    """A longer pause would look like a hang to SGLang's watchdog."""

    forward_sleep_time: Annotated[float, Field(le=_LONGEST_PAUSE_SECONDS)] | None


class InternalState(BaseModel):
    """SGLang checks the names, but lets NaN through its ranges."""

    server_args: dict[Text, Int64 | None]


class NewSession(BaseModel):
    """The settings of /open_session."""

    session_id: Text | None
    timeout: Finite | None


class LoraChange(BaseModel):
    """Of /load_lora_adapter and /unload_lora_adapter."""

    lora_name: Text
    lora_path: Annotated[Text, AfterValidator(_without_nul)] = ""


class WeightVersion(BaseModel):
    """Every later answer quotes it."""

    new_version: Text


_Model = TypeVar("_Model", bound=BaseModel)


def parse(model: type[_Model], values: Any, vocab_size: int = 0) -> _Model:
    """`values`, a dict or one of SGLang's request objects, as `model`. Raises a RequestError that names a bad field."""
    try:
        return model.model_validate(values, from_attributes=True, context={"vocab_size": vocab_size})
    except ValidationError as error:
        raise errors.invalid(error) from None
